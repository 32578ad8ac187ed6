"""Draw the figures of a board. Each function draws on one pair of axes."""

import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from zoo.leaderboard.records import Board, Summary
from zoo.leaderboard.tables import score_name

MARKERS, GLYPHS = "osD^vP", "●■◆▲▼✚"
GREY = "#9aa1ab"


class Style(NamedTuple):
    color: str
    marker: str
    glyph: str  # the marker as text


class Axis(NamedTuple):
    label: str
    position: Callable[[Summary], float | None]


Styles = dict[str, Style]

ESS = Axis("ESS per channel, forward", lambda cell: cell.ess.forward.entropy if cell.ess.forward else None)
SPEED = Axis("thousand tokens per second", lambda cell: (rate := cell.speed.tokens_per_second) and rate / 1000)


def styles_for(board: Board) -> Styles:
    """Return each mixer's colour and marker. Past ten colours, the marker tells mixers apart."""
    styles = {}
    for number, mixer in enumerate(dict.fromkeys(cell.mixer for cell in board.cells)):
        shape = number // 10 % len(MARKERS)
        styles[mixer] = Style(matplotlib.colors.to_hex(f"C{number % 10}"), MARKERS[shape], GLYPHS[shape])
    return styles


def learning_curves(styles: Styles, axes: Axes, cells: list[Summary]) -> None:
    _lines(styles, axes, {cell.mixer: cell.curve for cell in cells})
    axes.set(xlabel="step", xlim=(0, None))
    first = cells[0]
    _score_axis(axes, first if first.chosen_by is first.primary else _by_own_metric(first), "validation")


def score_by_length(styles: Styles, axes: Axes, cells: list[Summary]) -> None:
    _lines(styles, axes, {cell.mixer: cell.by_length.items() for cell in cells})
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("length")
    _score_axis(axes, _by_own_metric(cells[0]), "test")  # guessing changes with the length


def _by_own_metric(cell: Summary) -> Summary:
    """Return the cell for an axis in the task's own metric, without the line for guessing."""
    return cell.model_copy(update={"metric": cell.chosen_by.name, "guessing": None})


def score_against(styles: Styles, axis: Axis, axes: Axes, cells: list[Summary]) -> None:
    for cell in cells:
        if (x := axis.position(cell)) is not None:
            style = styles[cell.mixer]
            axes.errorbar(x, cell.mean, cell.spread, color=style.color, marker=style.marker, capsize=2)
    axes.set_xlabel(axis.label)
    axes.update_datalim([(0, cells[0].mean)])
    axes.autoscale_view()
    _score_axis(axes, cells[0], "test")


def comparable_rows(board: Board) -> dict[str, list[Summary]]:
    """Return the cells of each mixer with an accuracy on every task, so that all means cover the same tasks."""
    rows: dict[str, list[Summary]] = {}
    for cell in board.cells:
        rows.setdefault(cell.mixer, []).append(cell)
    return {
        mixer: cells
        for mixer, cells in rows.items()
        if all(cell.status == "finished" and cell.primary.is_share for cell in cells)
    }


def mean_score_against(styles: Styles, axis: Axis, axes: Axes, rows: dict[str, list[Summary]]) -> None:
    """Draw a point for each mixer, with both coordinates averaged over the tasks."""
    for mixer, cells in rows.items():
        positions = [x for cell in cells if (x := axis.position(cell)) is not None]
        if len(positions) == len(cells):
            point = statistics.mean(positions), statistics.mean(cell.mean for cell in cells)
            axes.plot(*point, color=styles[mixer].color, marker=styles[mixer].marker, ls="", label=mixer)
    if axis is SPEED and axes.lines:  # `identity` would crowd the others into a corner
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    axes.set(xlabel=axis.label, ylabel=f"mean test {score_name(cell for cells in rows.values() for cell in cells)}")
    axes.yaxis.set_major_formatter(_percent)


def _lines(styles: Styles, axes: Axes, points: dict[str, Iterable[tuple[int, float | None]]]) -> None:
    for mixer, own in points.items():
        known = [(x, y) for x, y in own if y is not None]
        axes.plot(*zip(*known, strict=True), color=styles[mixer].color, marker=styles[mixer].marker, ms=2.5, lw=1.3)


def _score_axis(axes: Axes, cell: Summary, split: str) -> None:
    axes.set_ylabel(f"{split} {cell.metric}")
    if cell.primary.is_share:
        axes.yaxis.set_major_formatter(_percent)
    if cell.guessing is not None:
        axes.axhline(cell.guessing, color=GREY, linestyle=":", lw=1)


def _percent(value: float, position: float) -> str:
    return f"{100 * value:.4g}%"
