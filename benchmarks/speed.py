"""The ops beside their peers, padding, and a training step, on the GPU if there is one."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import convolution, ops, padding, step
from benchmarks.common import Setup, machine, set_allocator
from zoo.utils.io import write_atomically

PARTS = {"convolution": convolution, "ops": ops, "padding": padding, "step": step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the plot goes beside this file. Parts that are not run stay in it")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--sizes", choices=("cpu", "gpu", "dry"), default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plain-allocator", action="store_true", help="as for a program that only imports a layer")
    arguments = parser.parse_args()
    setup, out = Setup.named(arguments.sizes), arguments.out or Path(f"speed-{arguments.sizes}.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    set_allocator(arguments.plain_allocator or setup.name != "cpu")

    torch.manual_seed(0)
    report = read(out) | {"format": 1, **machine("triton", "torch-fftconv", "fla-core")}
    for part in [arguments.only] if arguments.only else PARTS:
        print(f"{part}: ms, forward plus backward")
        report.pop(part, None)
        for row in PARTS[part].rows(setup):
            times = "  ".join(f"{name} {ms:.4g}" for name, ms in row["ms"].items())
            print(f"  {row.get('weights', row.get('label', '')):26} {tuple(row['shape'])!s:20} {times}")
            for name, reason in row["left_out"].items():
                print(f"    without {name}: {reason}")
            report.setdefault(part, []).append(row)
            write(out, report)  # after each row, in case a kernel takes the process down
    if arguments.only in (None, "convolution") and find_spec("matplotlib"):
        from benchmarks.speed_plot import draw

        draw(report, out.with_suffix(".png"))
    print(f"Wrote {out}")


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, report: dict[str, Any]) -> None:
    write_atomically(path, _compact(report))


def _compact(report: dict[str, Any]) -> str:
    """JSON with a line per row."""

    def lines(value: Any) -> str:
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {lines(value)}" for key, value in report.items()) + "\n}\n"


if __name__ == "__main__":
    main()
