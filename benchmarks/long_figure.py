"""Draw the README's figure: the accuracy, seconds, state and ESS of each mixer in the suite `long`."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zoo.leaderboard import plots, tables
from zoo.leaderboard.records import Board, Summary

TASKS = {
    "cifar10": "CIFAR-10\n1,024 pixels",
    "speech": "raw speech\n16,000 samples",
    "ecoli": "genes of E. coli\n1,024 bases",
}
TITLES = ("test accuracy, %", "seconds of training", "state, KiB", "effective state-size")

Bar = tuple[float, str]  # its length and its label


def figure(board: Board) -> Figure:
    styles = plots.styles_for(board)
    whole = Figure(figsize=(9.5, 5.4), layout="constrained")
    grid = whole.subplots(len(TASKS), len(TITLES), sharey=True, width_ratios=(3, 2, 2, 2))
    for (task, label), panels in zip(TASKS.items(), grid, strict=True):
        cells = [cell for cell in board.cells if cell.task == task]
        columns = zip(*map(_bars_of, cells), strict=True)
        for axes, bars in zip(panels, columns, strict=True):
            _draw(axes, {cell.mixer: bar for cell, bar in zip(cells, bars, strict=True)}, styles)
        panels[0].set_ylabel(f"{label}\nguessing: {cells[0].guessing:.0%}", fontweight="bold", fontsize=9)
        panels[0].set_xlim(0, 1.3)  # one scale for all tasks, with room for the labels
    for axes, title in zip(grid[0], TITLES, strict=True):
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    grid[0, 0].invert_yaxis()
    return whole


def _bars_of(cell: Summary) -> list[Bar]:
    """Return a cell's bar under each title. In place of a score, a skipped cell says what a run would cost."""
    accuracy = cell.mean, tables.score(cell).text
    if not cell.scores:
        return [accuracy, (0, ""), (0, ""), (0, "")]
    seconds, kib, ess = cell.seconds_for(cell.steps) or 0, (cell.state_bytes or 0) / 1024, plots.ESS.position(cell) or 0
    windowed = " (within windows)" if cell.ess.windowed else ""
    return [accuracy, (seconds, f"{seconds:,.0f}"), (kib, f"{kib:,.0f}"), (ess, f"{ess:,.1f}{windowed}")]


def _draw(axes: Axes, bars: dict[str, Bar], styles: plots.Styles) -> None:
    lengths, labels = zip(*bars.values(), strict=True)
    drawn = axes.barh(list(bars), lengths, height=0.7, color=[styles[mixer].color for mixer in bars])
    axes.bar_label(drawn, labels, padding=3, fontsize=8.5)
    axes.margins(x=0.35, y=0.03)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
