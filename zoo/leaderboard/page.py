"""A board as one self-contained HTML page."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes

from ess.reporting.page import data_uri
from ess.reporting.plots import svg
from zoo.leaderboard import tables
from zoo.leaderboard.records import Board, Summary

MARKERS = "osD^vP"
Styles = dict[str, dict[str, str]]


def render(board: Board) -> str:
    loader = jinja2.PackageLoader("zoo.leaderboard", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    overview = tables.overview(board)
    styles = {mixer: _style(number) for number, mixer in enumerate(overview)}
    tasks = [_task(task, cells, styles) for task, cells in tables.by_task(board).items()]
    return environment.get_template("page.html").render(
        name=board.suite.name, overview=overview, tasks=tasks, notes=tables.notes(board), styles=styles
    )


def _style(number: int) -> dict[str, str]:
    """A mixer's colour and marker. Past ten colours, the marker tells mixers apart."""
    shape = number // 10 % len(MARKERS)
    return {"color": matplotlib.colors.to_hex(f"C{number % 10}"), "marker": MARKERS[shape], "glyph": "●■◆▲▼✚"[shape]}


def _task(name: str, cells: list[Summary], styles: Styles) -> dict[str, Any]:
    scored = [cell for cell in cells if cell.scores]
    drawings: dict[str, Callable[[Axes, list[Summary]], None]] = {
        "Learning curves": partial(_curves, styles),
        "Score against ESS": partial(_against, styles, "ESS per channel, forward", _ess),
        "Score against speed": partial(_against, styles, "thousand tokens per second", _speed),
    }
    return {
        "name": name,
        "caption": tables.caption(cells),
        "rows": [(tables.row(cell), tables.is_win(cell, cells)) for cell in cells],
        "problems": tables.problems(cells),
        "commands": {cell.mixer: cell.command for cell in cells if cell.command},
        "figures": {title: data_uri(svg(draw, scored)) for title, draw in drawings.items() if scored},
    }


def _curves(styles: Styles, axes: Axes, cells: list[Summary]) -> None:
    for cell in cells:
        style = styles[cell.mixer]
        axes.plot(*zip(*cell.curve, strict=True), color=style["color"], marker=style["marker"], ms=2.5, lw=1.3)
    axes.set(xlabel="step", xlim=(0, None))
    _score_axis(axes, cells[0], "validation")


def _against(
    styles: Styles, label: str, position: Callable[[Summary], float | None], axes: Axes, cells: list[Summary]
) -> None:
    for cell in cells:
        if (x := position(cell)) is not None:
            style = styles[cell.mixer]
            axes.errorbar(x, cell.mean, cell.spread, color=style["color"], marker=style["marker"], capsize=2)
    axes.set_xlabel(label)
    axes.update_datalim([(0, cells[0].mean)])
    axes.autoscale_view()
    _score_axis(axes, cells[0], "test")


def _score_axis(axes: Axes, cell: Summary, split: str) -> None:
    axes.set_ylabel(f"{split} {cell.metric}")
    if cell.primary.is_share:
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    if cell.guessing is not None:
        axes.axhline(cell.guessing, color="#9aa1ab", linestyle=":", lw=1)


def _ess(cell: Summary) -> float | None:
    return cell.ess.forward.entropy if cell.ess.forward else None


def _speed(cell: Summary) -> float | None:
    rate = cell.speed.tokens_per_second
    return rate and rate / 1000
