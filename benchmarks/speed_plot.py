"""The picture of `benchmarks.speed`."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]
OURS = {
    "numba": "zoo, CPU kernels",
    "torch": "zoo, torch backend",
    "triton": "zoo, triton backend",
    "floor": "bandwidth floor",
}


def draw(report: dict[str, Any], path: Path) -> None:
    kinds = list(dict.fromkeys(row["weights"] for row in report["convolution"]))
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplot_mosaic([kinds])
    for kind in kinds:
        _lines(panels[kind], [row for row in report["convolution"] if row["weights"] == kind])
        panels[kind].set(title=f"Filter: {kind}", ylabel="times as fast as autograd through rfft")
    panels[kinds[0]].legend(fontsize=8)
    hardware = report.get("gpu") or f"{report['cpu']}, {report['threads']} threads"
    figure.suptitle(f"Forward plus backward on {hardware}, torch {report['versions']['torch']}")
    figure.savefig(path, dpi=100)


def _lines(axes: Axes, rows: list[Row]) -> None:
    for name in dict.fromkeys(name for row in rows for name in row["ms"]):
        points = [(row["shape"][2], row["ms"]["autograd"] / row["ms"][name]) for row in rows if name in row["ms"]]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=OURS.get(name, name))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    lengths = [row["shape"][2] for row in rows][:: 1 + (len(rows) > 6)]
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("length")
    axes.grid(alpha=0.25)
