"""Write the committed leaderboards into the docs, after `<!-- SUITE -->`, and in full beside their data.

`<!-- SUITE by length -->` gets the scores at other lengths. `<!-- SUITE briefly -->` gets only the tasks on which every
run has converged, and only the mixers that were run on every task. The README's figure is drawn too.
"""

import re
from pathlib import Path

from benchmarks import long_figure
from zoo.leaderboard import formats, tables
from zoo.leaderboard.board import DATA, read_board
from zoo.leaderboard.records import Board

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
SLOT = re.compile(r"(<!-- (?!end)(\w+)( by length| briefly)? -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        table = {None: formats.markdown_overview, " by length": _by_length, " briefly": _briefly}[slot[3]]
        return f"{slot[1]}\n{table(read_board(RESULTS / slot[2]))}\n\n{slot[4]}"

    return SLOT.sub(fill, page)


def _by_length(board: Board) -> str:
    return formats.markdown_rows(tables.by_length(board.cells))


def _briefly(board: Board) -> str:
    rising = {cell.task for cell in board.cells if cell.improving}
    partial = {cell.mixer for cell in board.cells if not cell.scores}
    cells = [
        cell.model_copy(update={"steps_to_target": None})
        for cell in board.cells
        if cell.task not in rising and cell.mixer not in partial
    ]
    return formats.markdown_overview(board.model_copy(update={"cells": cells}))


def main() -> None:
    long_figure.figure(read_board(RESULTS / "long")).savefig(ROOT / "docs/long.png", dpi=110)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for data in RESULTS.glob(f"*/{DATA}"):
        data.with_suffix(".md").write_text(formats.as_markdown(read_board(data.parent)), encoding="utf-8")


if __name__ == "__main__":
    main()
