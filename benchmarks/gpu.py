"""Prove the GPU paths in under 8 minutes, with no network: the GPU tests, `benchmarks.speed` and `zoo bench`.

Each stage has its own process and time limit, and the data file is written after every row.
"""

import argparse
import csv
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import zoo
from benchmarks import convolution, ops, speed
from benchmarks.common import RECALL_SHAPE, Setup
from zoo.bench.options import MIXERS
from zoo.bench.phases import training_step
from zoo.settings import presets
from zoo.utils.words import as_words

ROOT = Path(__file__).parent.parent
SECONDS = {"tests": 210, "compiling": 50, "convolution": 45, "ops": 25, "layers": 65, "step": 50, "padding": 20}
MAX_WORKERS = 12  # each holds a context on the GPU
LAYERS = {  # the settings of `zoo bench`
    "gpu": {"lengths": [512, 2048, 4096, 16_384], "model.dim": 768, "tokens": 2**16, "seconds": 0.5},
    "dry": {"lengths": [16], "model.dim": 64, "tokens": 32, "seconds": 0.01},
}
PEERS = ("bare_sdpa", "{name:orchid,backend:torch}", "{name:orchid,backend:reference}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("speed-gpu.json"), help="the logs and the plot go beside it")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny sizes in Triton's interpreter, to check this script"
    )
    arguments = parser.parse_args()
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error("torch finds no GPU. --dry-run checks this script without one.")
    out, is_dry = arguments.out.resolve(), arguments.dry_run
    out.parent.mkdir(parents=True, exist_ok=True)
    for earlier in (out, _layers_table(out)):
        earlier.unlink(missing_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(
        out.with_suffix(".cache")
    )  # a stage that is cut off must not mark the user's table
    if is_dry:
        os.environ["TRITON_INTERPRET"] = "1"

    started, allowed, stages = time.monotonic(), 0, []
    for stage, seconds in SECONDS.items():
        began, allowed = time.monotonic(), allowed + seconds  # a stage also gets what the earlier ones left over
        status = _run(_command(stage, out, is_dry), out.with_suffix(f".{stage}.log"), started + allowed - began)
        if status == "passed" and not is_dry and _lacks_a_figure(stage, out):
            status = "incomplete"
        stages.append({"stage": stage, "status": status, "seconds": round(time.monotonic() - began)})
        print(f"{stage}: {status}, after {stages[-1]['seconds']} s", flush=True)
        speed.write(out, speed.read(out) | {"stages": stages})
    print(*goals(out), f"The data is in {out}, with a log for each stage beside it.", sep="\n")
    return any(stage["status"] != "passed" for stage in stages)


def _lacks_a_figure(stage: str, out: Path) -> bool:
    """A contender that raises is only left out, and the log says why."""
    if stage == "layers":
        return any(row["mixer"] == "orchid" and row["status"] != "timed" for row in layer_rows(out))
    return any(name in row["left_out"] for row in speed.read(out).get(stage, []) for name in ("triton", "graph"))


def layer_rows(out: Path) -> list[dict[str, str]]:
    """Read what `zoo bench` has written beside `out`, if anything."""
    table = _layers_table(out)
    return list(csv.DictReader(table.read_text(encoding="utf-8").splitlines())) if table.exists() else []


def _layers_table(out: Path) -> Path:
    return out.with_suffix(".layers") / "bench.csv"


def goals(out: Path) -> list[str]:
    """Describe the figures that the kernels are tuned towards."""
    report, lines = speed.read(out), []
    ms = {(row["mixer"], int(row["length"])): float(row["ms"]) for row in layer_rows(out) if row["status"] == "timed"}
    for mixer, length in ms:
        if mixer == "orchid" and ("bare_sdpa", length) in ms:
            ratio, goal = ms["bare_sdpa", length] / ms[mixer, length], {2048: " (goal 1)", 16_384: " (goal 5)"}
            lines.append(f"Orchid at {length:,}: {ratio:.2f} times as fast as bare SDPA{goal.get(length, '')}")
    for row in report.get("convolution", []):
        if "triton" in row["ms"]:
            ratio, length = row["ms"]["triton"] / row["ms"]["floor"], row["shape"][2]
            lines.append(
                f"Filter, {row['weights']}, at {length:,}: {ratio:.2f} times its floor (goal 2.5 up to 16,384)"
            )
    for row in report.get("step", []):
        if "graph" in row["ms"]:
            lines.append(f"Recall step of {row['label']}: {row['ms']['graph']:.2f} ms (goal 1.5)")
    return lines


def compile_kernels(name: str) -> None:
    """Fill Triton's cache on all cores, so that the timed stages find their kernels built."""
    setup = Setup.named(name)
    jobs = [job for part in (convolution, ops) for job in part.compiling_jobs(setup)]
    sizes = LAYERS[name]
    shapes = [(sizes["tokens"] // length, length, sizes["model.dim"]) for length in sizes["lengths"]]
    for shape in [*shapes, RECALL_SHAPE] if name == "gpu" else shapes:
        # GLA's kernel is another library's, which may be absent.
        jobs += [partial(_call_layer, mixer, shape, setup) for mixer in MIXERS if mixer != "gla"]
    with multiprocessing.get_context("spawn").Pool(_workers()) as pool:
        pool.map(operator.call, jobs, chunksize=1)


def _call_layer(name: str, shape: tuple[int, int, int], setup: Setup) -> None:
    preset = presets.compose(mixer=name)["mixer"]
    layer = zoo.create_mixer(name, **preset, dim=shape[2], seq_len=shape[1], backend="triton").to(setup.device)
    x = torch.randn(shape, device=setup.device, requires_grad=True)
    training_step(layer, x, list(layer.parameters()), setup.dtype)()


def _command(stage: str, out: Path, is_dry: bool) -> list[str]:
    name = "dry" if is_dry else "gpu"
    if stage == "tests":
        in_parallel = ["-n", str(_workers()), "--dist", "loadgroup"] if find_spec("xdist") else []
        return ["-m", "pytest", "tests/gpu", "-v", *in_parallel, *(["-k", "rope"] if is_dry else [])]
    if stage == "compiling":
        return ["-c", f"from benchmarks.gpu import compile_kernels; compile_kernels({name!r})"]
    if stage == "layers":
        settings = {"mixers": [*MIXERS, *PEERS], "plugins": ["benchmarks/bare_sdpa_plugin.py"], "phases": ["training"]}
        settings |= {"trainer.precision": "bf16", "out": _layers_table(out).parent}
        return ["-m", "zoo", "bench", *as_words(settings | LAYERS[name])]
    return ["-m", "benchmarks.speed", "--only", stage, "--sizes", name, "--out", str(out)]


def _run(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("w") as stream:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=stream, stderr=stream, start_new_session=True)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.wait()


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


if __name__ == "__main__":
    sys.exit(main())
