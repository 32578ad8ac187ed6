"""Write the committed leaderboards into the docs, after `<!-- SUITE -->`, and in full beside their data.

`<!-- SUITE by length -->` gets the scores at other lengths, and `<!-- SUITE briefly -->` only the scores of the rows
that were run on every task. It also draws the README's picture.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from zoo.leaderboard import formats, plots, tables
from zoo.leaderboard.board import DATA, read_board
from zoo.leaderboard.records import Board

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
HEADLINE = "cpu"
SLOT = re.compile(r"(<!-- (?!end)(\w+)( by length| briefly)? -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        table = {None: formats.markdown_overview, " by length": _by_length, " briefly": _briefly}[slot[3]]
        return f"{slot[1]}\n{table(read_board(RESULTS / slot[2]))}\n\n{slot[4]}"

    return SLOT.sub(fill, page)


def _by_length(board: Board) -> str:
    return formats.markdown_rows(tables.by_length(board.cells))


def _briefly(board: Board) -> str:
    partial = {cell.mixer for cell in board.cells if not cell.scores}
    cells = [cell.model_copy(update={"steps_to_target": None}) for cell in board.cells if cell.mixer not in partial]
    return formats.markdown_overview(board.model_copy(update={"cells": cells}))


def picture(board: Board) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    styles, rows = plots.styles_for(board), plots.comparable_rows(board)
    del rows["identity"]  # far below, it would flatten the others
    for axes, axis in zip(figure.subplots(1, 2, sharey=True), (plots.ESS, plots.SPEED), strict=True):
        plots.mean_score_against(styles, axis, axes, rows)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def main() -> None:
    picture(read_board(RESULTS / HEADLINE)).savefig(ROOT / "docs/leaderboard.png", dpi=110)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for data in RESULTS.glob(f"*/{DATA}"):
        data.with_suffix(".md").write_text(formats.as_markdown(read_board(data.parent)), encoding="utf-8")


if __name__ == "__main__":
    main()
