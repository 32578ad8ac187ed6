"""Write the committed leaderboards into the docs, after `<!-- SUITE -->`, and in full beside their data."""

import re
from pathlib import Path

from zoo.leaderboard import tables
from zoo.leaderboard.board import DATA, read_board

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
SLOT = re.compile(r"(<!-- (?!end)(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        return f"{slot[1]}\n{tables.markdown_headline(read_board(RESULTS / slot[2]))}\n\n{slot[3]}"

    return SLOT.sub(fill, page)


def main() -> None:
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for data in RESULTS.glob(f"*/{DATA}"):
        data.with_suffix(".md").write_text(tables.as_markdown(read_board(data.parent)), encoding="utf-8")


if __name__ == "__main__":
    main()
