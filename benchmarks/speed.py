"""The convolution beside its peers, and all six layers by length, on the GPU if there is one."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks import convolution, layers
from benchmarks.common import machine
from benchmarks.speed_plot import draw

PARTS = {"convolution": convolution.rows, "layers": layers.rows}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = re.sub(r"\W+", "-", torch.cuda.get_device_name().lower()) if device.type == "cuda" else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(f"speed-{name}.json"), help="the plot goes beside this file")
    parser.add_argument("--only", choices=PARTS)
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    report: dict[str, Any] = {"format": 1, **machine("triton", "torch-fftconv", "fla-core")}
    for part in [arguments.only] if arguments.only else PARTS:
        print(f"{part}: ms, forward plus backward")
        for row in PARTS[part](device):
            times = "  ".join(f"{name} {ms:.4g}" for name, ms in row["ms"].items())
            print(f"  {row.get('weights', ''):15} {tuple(row['shape'])!s:20} {times}")
            for name, reason in row["left_out"].items():
                print(f"    without {name}: {reason}")
            report.setdefault(part, []).append(row)
            arguments.out.write_text(_compact(report))  # after each row, in case a kernel takes the process down
    if "layers" in report:
        length = layers.overtakes_at(report["layers"])
        print(f"Orchid overtakes attention at length {length}." if length else "Orchid does not overtake attention.")
    draw(report, arguments.out.with_suffix(".png"))
    print(f"Wrote {arguments.out} and {arguments.out.with_suffix('.png')}")


def _compact(report: dict[str, Any]) -> str:
    """JSON with a line per row."""

    def lines(value: Any) -> str:
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {lines(value)}" for key, value in report.items()) + "\n}\n"


if __name__ == "__main__":
    main()
