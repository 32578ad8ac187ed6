"""This tree beside an earlier commit, on a CPU: layers, ops and the step of `zoo train`.

Each tree runs in a process of its own, and the two take turns. Their results are compared before they are timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import machine, set_allocator
from benchmarks.speed import write

ROOT, COMMIT = Path(__file__).parent.parent, "d39c251"
MIXERS = ("orchid", "hyena", "m2", "mamba", "gla", "gated_deltanet")
OTHERS = ("mamba2", "causal_orchid", "s4d", "ckconv", "performer", "attention")
PAUSE = 0.01  # seconds, in which the other process's idle threads stop spinning

Job = dict[str, Any]


def layers(names: tuple[str, ...], *shapes: tuple[int, int, int], **options: Any) -> list[Job]:
    return [{"work": "layer", "name": name, "shape": shape, **options} for shape in shapes for name in names]


PARTS: dict[str, list[Job]] = {
    "layers": layers(MIXERS, (32, 130, 64), (4, 4098, 64)),
    "step": [{"work": "step", "name": name} for name in (*MIXERS, "attention")],
    "other sizes": layers(MIXERS, (16, 333, 96), (3, 2500, 128), (1, 16_000, 64), (4, 16_000, 24)),
    "width 768": layers(MIXERS, (8, 130, 768), (1, 4098, 768)),
    "padded": layers(MIXERS, (32, 150, 64), (8, 1500, 64), is_padded=True),
    "bfloat16": layers(MIXERS, (32, 130, 64), (4, 4098, 64), is_autocast=True),
    "other mixers": layers(OTHERS, (32, 130, 64)) + layers(OTHERS, (32, 150, 64), is_padded=True),
    "tiny": [
        *layers(MIXERS, (1, 8, 16), (2, 32, 64)),
        *layers(MIXERS, (1, 8, 16), is_forward=True),
        *(
            {"work": "op", "name": name, "shape": (1, 8, 4), "is_forward": only}
            for name in ("fft_conv", "spectral_filter")
            for only in (False, True)
        ),
    ],
}


class Tree:
    """A process that runs jobs with the package in `folder`."""

    def __init__(self, folder: Path | str) -> None:
        command, environment = (
            [sys.executable, str(ROOT / "benchmarks/release_jobs.py")],
            os.environ | {"PYTHONPATH": str(folder)},
        )
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, job: Job | None) -> Any:
        """Set a job up and return a sample of its results. Without one, return the seconds that the last job takes."""
        time.sleep(PAUSE)
        print(json.dumps(job), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def compare(jobs: list[Job], trees: dict[str, Tree], seconds: float) -> Iterator[dict[str, Any]]:
    for job in jobs:
        then, now = (tree.ask(job) for tree in trees.values())
        error = (sum((a - b) ** 2 for a, b in zip(then, now, strict=True)) / sum(a**2 for a in then)) ** 0.5
        if not error < (5e-2 if job.get("is_autocast") else 1e-3):
            raise RuntimeError(f"{job} is off by {error:.1e}, so its time means nothing.")
        times, deadline = {name: [] for name in trees}, time.monotonic() + seconds
        while len(times["now"]) < 5 or time.monotonic() < deadline:
            for name, tree in trees.items():
                times[name].append(tree.ask(None))
        ms = {name: round(1000 * statistics.median(taken), 4) for name, taken in times.items()}
        yield job | {"ms": ms, "speedup": round(ms["then"] / ms["now"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=COMMIT)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=3, help="for timing one row")
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    set_allocator(is_plain=False)
    report = {"format": 1, "commit": arguments.commit, **machine("numba")}
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", arguments.commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = {"then": Tree(folder), "now": Tree(ROOT)}
        for part in arguments.only:
            print(f"{part}: ms then and now")
            for row in compare(PARTS[part], trees, arguments.seconds):
                label = " ".join([row["name"], str(row.get("shape", "")), "forward" if row.get("is_forward") else ""])
                print(
                    f"  {label:42} {row['ms']['then']:9.3f} {row['ms']['now']:9.3f}  {row['speedup']:.2f} times",
                    flush=True,
                )
                report.setdefault(part, []).append(row)
    if arguments.out:
        write(arguments.out, report)


if __name__ == "__main__":
    main()
