"""The picture of `benchmarks.speed`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.layers import overtakes_at

Row = dict[str, Any]
OURS = {
    "numba": "zoo, CPU kernels",
    "torch": "zoo, torch backend",
    "triton": "zoo, triton backend",
    "floor": "bandwidth floor",
}


def draw(report: dict[str, Any], path: Path) -> None:
    kinds = list(dict.fromkeys(row["weights"] for row in report.get("convolution", [])))
    layout = [names for names in (kinds, ["time", "memory"] * ("layers" in report)) if names]
    figure = Figure(figsize=(11, 3.8 * len(layout)), layout="constrained")
    panels = figure.subplot_mosaic([[name for name in names for _ in range(12 // len(names))] for names in layout])
    for kind in kinds:
        rows = [row for row in report["convolution"] if row["weights"] == kind]
        _lines(panels[kind], rows, 2, lambda row, name: row["ms"]["autograd"] / row["ms"][name])
        panels[kind].set(title=f"Filter: {kind}", ylabel="times as fast as autograd through rfft")
    if rows := report.get("layers"):
        _lines(panels["time"], rows, 1, lambda row, name: 1e3 * row["ms"][name] / _tokens(row))
        _lines(panels["memory"], rows, 1, lambda row, name: 1024 * row["peak_mib"][name] / _tokens(row))
        panels["time"].set(title=f"One layer of width {rows[0]['shape'][2]}: time", ylabel="µs per token")
        panels["memory"].set(title="Peak memory", ylabel="KiB per token")
        if length := overtakes_at(rows):
            panels["time"].axvline(length, color="grey", linestyle=":", label=f"Orchid leads bare SDPA from {length}")
    for names in layout:
        panels[names[0]].legend(fontsize=8)
    hardware = report.get("gpu") or f"{report['cpu']}, {report['threads']} threads"
    figure.suptitle(f"Forward plus backward on {hardware}, torch {report['versions']['torch']}")
    figure.savefig(path, dpi=100)


def _lines(axes: Axes, rows: list[Row], length_axis: int, value: Callable[[Row, str], float]) -> None:
    for name in dict.fromkeys(name for row in rows for name in row["ms"]):
        points = [(row["shape"][length_axis], value(row, name)) for row in rows if name in row["ms"]]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=OURS.get(name, name))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    lengths = [row["shape"][length_axis] for row in rows][:: 1 + (len(rows) > 6)]
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("length")
    axes.grid(alpha=0.25)


def _tokens(row: Row) -> int:
    return row["shape"][0] * row["shape"][1]
