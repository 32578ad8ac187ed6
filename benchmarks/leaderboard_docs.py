"""Write the committed leaderboards into the docs, between `<!-- SUITE PART -->` and `<!-- end -->`."""

import re
from pathlib import Path

from zoo.leaderboard import tables
from zoo.leaderboard.board import read_board

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
SLOT = re.compile(r"(<!-- (\w+) (headline|tables) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        board = read_board(RESULTS / slot[2])
        text = tables.markdown_headline(board) if slot[3] == "headline" else tables.markdown_body(board, "###")
        return f"{slot[1]}\n{text}\n\n{slot[4]}"

    return SLOT.sub(fill, page)


def main() -> None:
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
