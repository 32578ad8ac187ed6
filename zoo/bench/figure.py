"""Draw the figure of `zoo bench`: time and memory by length, with a column for each phase."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from zoo.bench.rows import Row
from zoo.utils.figures import TEXT_WIDTH, Style, log_axis, paper_style, styles_for

TITLES = {"training": "Training step", "prompt": "Reading a prompt", "decoding": "Decoding"}
QUANTITIES = {"us_per_token": "Time per token (µs)", "peak_mib": "Peak memory (MiB)"}
PANEL_HEIGHT, LEGEND_LINE = 1.9, 0.2  # inches
LEGEND_CHARACTERS = 110  # that fit across the figure
MAX_TICKS = 4  # in a third of the figure's width


def draw(rows: Sequence[Row]) -> Figure:
    """Draw the rows that were timed. A single phase has its two panels side by side."""
    timed = [row for row in rows if row.status == "timed"]
    phases = list(dict.fromkeys(row.phase for row in timed))
    styles = styles_for(row.mixer for row in rows)  # a mixer keeps its colour, whichever of the others were timed
    labels = [label for label in styles if any(row.mixer == label for row in timed)]
    down, across = (1, 2) if len(phases) == 1 else (2, len(phases))
    in_a_line = max(LEGEND_CHARACTERS // (max(map(len, labels)) + 7), 1)
    legend_lines = -(-len(labels) // in_a_line)
    with paper_style():
        figure = Figure(figsize=(TEXT_WIDTH, PANEL_HEIGHT * down + 0.3 + LEGEND_LINE * legend_lines))
        panels = iter(figure.subplots(down, across).flat)
        for line, (quantity, meaning) in enumerate(QUANTITIES.items()):
            for column, phase in enumerate(phases):
                axes = next(panels)
                _draw_lines(axes, [row for row in timed if row.phase == phase], quantity, styles)
                _mark_lengths(axes, sorted({row.length for row in timed}), MAX_TICKS * 3 // across)
                if line == 0 or down == 1:
                    axes.set_title(TITLES[phase])
                if line == 1 or down == 1:
                    axes.set_xlabel("Sequence length" if phase == "training" else "Prompt length")
                if column == 0:
                    axes.set_ylabel(meaning)
        figure.align_ylabels()
        handles = [Line2D([], [], **styles[label]._asdict()) for label in labels]
        figure.legend(handles, labels, loc="outside upper center", ncols=-(-len(labels) // legend_lines))
    return figure


def _draw_lines(axes: Axes, rows: Sequence[Row], quantity: str, styles: Mapping[str, Style]) -> None:
    for label, style in styles.items():
        own = [row for row in rows if row.mixer == label and getattr(row, quantity) > 0]
        axes.plot([row.length for row in own], [getattr(row, quantity) for row in own], **style._asdict())
    values = [value for row in rows if (value := getattr(row, quantity)) > 0]
    if values and max(values) > 8 * min(values):
        log_axis(axes, "y")
    else:  # a logarithmic axis would have a tick or two
        axes.set_ylim(0, 1.1 * max(values, default=1))


def _mark_lengths(axes: Axes, lengths: Sequence[int], most: int) -> None:
    log_axis(axes, "x", base=2)
    margin = max((lengths[-1] / lengths[0]) ** 0.06, 1.1)
    axes.set_xlim(lengths[0] / margin, lengths[-1] * margin)
    ticks = [lengths[0]]
    for length in lengths[1:]:  # those that are far enough apart for their numbers
        if length / ticks[-1] >= 0.99 * (lengths[-1] / lengths[0]) ** (1 / most):
            ticks.append(length)
    axes.set_xticks(ticks)
    axes.set_xticks([], minor=True)
