"""Draw a report's figure: a panel for each task and x, and a line for each mixer with a band over its seeds."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zoo.reporting.columns import is_share, scale, title
from zoo.reporting.grouping import Point, shown
from zoo.reporting.results import is_setting
from zoo.scoring.metrics import METRICS
from zoo.utils.figures import TEXT_WIDTH, Style, log_axis, paper_style, styles_for

PANELS_IN_A_ROW, PANEL_HEIGHT, LEGEND_ROW_HEIGHT = 3, 2.3, 0.17  # inches
CHARACTERS_PER_INCH = 15
LOG_RATIO = 8  # of the largest value to the smallest, from which an axis is logarithmic
MOST_TICKS = 8


def draw(points: Sequence[Point], xs: Sequence[str], ys: Mapping[str, str]) -> Figure:
    """Draw the points. `ys` names each panel's column."""
    panels = [(panel, x) for panel in ys for x in xs]
    across = len(xs) if len(xs) > 1 else 2 if len(panels) == 4 else min(len(panels), PANELS_IN_A_ROW)
    down, width = -(-len(panels) // across), TEXT_WIDTH if across > 1 else TEXT_WIDTH * 0.55
    styles = styles_for(sorted(point.line for point in points))  # the same mixers get the same colours in any figure
    fit = max(int(width * CHARACTERS_PER_INCH / (max(map(len, styles)) + 6)), 1)
    legend_rows = -(-(len(styles) + 1) // fit)
    with paper_style():
        figure = Figure(figsize=(width, PANEL_HEIGHT * down + LEGEND_ROW_HEIGHT * legend_rows))
        for number, (panel, x) in enumerate(panels):
            axes = figure.add_subplot(down, across, number + 1)
            _draw_panel(axes, [point for point in points if point.panel == panel], x, ys[panel], styles)
            axes.set_title(panel)
        entries = {label: line for axes in figure.axes for line in axes.lines if (label := line.get_gid())}
        labels = sorted(entries, key=lambda label: label not in styles)
        columns = -(-len(labels) // legend_rows)
        figure.legend([entries[label] for label in labels], labels, loc="outside lower center", ncols=columns)
    return figure


def _draw_panel(axes: Axes, points: list[Point], x: str, y: str, styles: Mapping[str, Style]) -> None:
    points = [
        point for point in points if point.runs[y].notna().any() and (is_setting(x) or point.runs[x].notna().any())
    ]
    if not points:
        axes.set_axis_off()
        return
    runs = pd.concat(point.runs for point in points)
    is_numeric = pd.api.types.is_numeric_dtype(runs[x]) and not pd.api.types.is_bool_dtype(runs[x])
    categories = [] if is_numeric and runs[x].notna().all() else list(dict.fromkeys(map(shown, runs[x])))
    lines = list(dict.fromkeys(point.line for point in points))
    for number, line in enumerate(lines):
        shift = 0 if x == "mixer" else 0.5 * ((number + 0.5) / len(lines) - 0.5)  # so that bars do not hide each other
        own = sorted(
            (categories.index(shown(p.runs[x].iloc[0])) + shift if categories else p.runs[x].mean() * scale(x), n, p)
            for n, p in enumerate(points)
            if p.line == line
        )
        places, scores = [place for place, *_ in own], [p.runs[y] * scale(y) for *_, p in own]
        low, mean, high = ([getattr(score, name)() for score in scores] for name in ("min", "mean", "max"))
        style, is_joined = styles[line], len(own) > 1 and not categories
        axes.plot(places, mean, **style._asdict(), linestyle="-" if is_joined else "", gid=line)
        if is_joined:
            axes.fill_between(places, low, high, color=style.color, alpha=0.15, linewidth=0)
        else:
            axes.vlines(places, low, high, color=style.color, linewidth=0.9)
    _mark_baseline(axes, runs, y)
    axes.set(xlabel=title(x), ylabel=title(y))
    if categories:
        axes.set_xticks(range(len(categories)), categories)
        for label in axes.get_xticklabels() if sum(map(len, categories)) > 24 else ():
            label.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
        axes.set_xlim(-0.5, len(categories) - 0.5)
    elif _is_logarithmic(runs[x], x):
        log_axis(axes, "x")
    if not categories and is_setting(x) and runs[x].nunique() <= MOST_TICKS:
        axes.set_xticks(values := runs[x].unique(), [f"{value:,g}" for value in values])
        axes.minorticks_off()
    if _is_logarithmic(runs[y], y):
        log_axis(axes, "y")


def _is_logarithmic(values: pd.Series, column: str) -> bool:
    return not is_share(column) and values.min() > 0 and values.max() >= LOG_RATIO * values.min()


def _mark_baseline(axes: Axes, runs: pd.DataFrame, y: str) -> None:
    """Draw what guessing scores, if that is about the same for every point."""
    baseline = METRICS[y].baseline if y in METRICS and y != "loss" else None
    if baseline in runs and runs[baseline].notna().all() and runs[baseline].max() <= 1.2 * runs[baseline].min():
        axes.axhline(runs[baseline].mean() * scale(y), color="#777777", linestyle=":", linewidth=0.9, gid="guessing")
