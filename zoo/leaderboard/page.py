"""Render a board as one self-contained HTML page."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from matplotlib.axes import Axes

from ess.reporting.page import data_uri
from ess.reporting.plots import svg
from zoo.leaderboard import notes, plots, tables
from zoo.leaderboard.records import Board, Summary

AXES = {"ESS": plots.ESS, "speed": plots.SPEED}


def render(board: Board) -> str:
    loader = jinja2.PackageLoader("zoo.leaderboard", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    styles, rows = plots.styles_for(board), plots.comparable_rows(board)
    tasks = [_task(task, cells, styles) for task, cells in tables.by_task(board).items()]
    score = tables.score_name(board.cells).capitalize()
    figures = {
        f"{score} against {name}, over all tasks": data_uri(svg(partial(plots.mean_score_against, styles, axis), rows))
        for name, axis in AXES.items()
        if rows and len(tasks) > 1
    }
    return environment.get_template("page.html").render(
        name=board.suite.name,
        overview=tables.overview(board),
        columns=tables.overview_columns(board),
        guessing=tables.guessing(board),
        figures=figures,
        tasks=tasks,
        notes=notes.notes(board),
        styles=styles,
    )


def _task(name: str, cells: list[Summary], styles: plots.Styles) -> dict[str, Any]:
    scored, by_length = [cell for cell in cells if cell.scores], tables.by_length(cells)
    drawings: dict[str, Callable[[Axes, list[Summary]], None]] = {
        "Learning curves": partial(plots.learning_curves, styles)
    }
    drawings |= {f"Score against {title}": partial(plots.score_against, styles, axis) for title, axis in AXES.items()}
    if by_length:
        drawings["Score by length"] = partial(plots.score_by_length, styles)
    return {
        "name": name,
        "caption": notes.caption(cells),
        "rows": [(tables.row(cell), tables.is_win(cell, cells)) for cell in cells],
        "length_caption": notes.length_caption(cells),
        "length_rows": [(row, False) for row in by_length],
        "problems": notes.problems(cells),
        "commands": {cell.mixer: cell.command for cell in cells if cell.command},
        "figures": {title: data_uri(svg(draw, scored)) for title, draw in drawings.items() if scored},
    }
