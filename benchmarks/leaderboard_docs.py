"""Write the committed leaderboards into the docs, after `<!-- SUITE -->`, and in full beside their data.

It also draws the README's picture.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from zoo.leaderboard import plots, tables
from zoo.leaderboard.board import DATA, read_board
from zoo.leaderboard.records import Board

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
HEADLINE = "cpu"
SLOT = re.compile(r"(<!-- (?!end)(\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        return f"{slot[1]}\n{tables.markdown_headline(read_board(RESULTS / slot[2]))}\n\n{slot[3]}"

    return SLOT.sub(fill, page)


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
        data.with_suffix(".md").write_text(tables.as_markdown(read_board(data.parent)), encoding="utf-8")


if __name__ == "__main__":
    main()
