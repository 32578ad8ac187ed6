import re
import tomllib
from importlib import import_module

import pytest

from benchmarks import long_figure
from benchmarks.leaderboard_docs import RESULTS, filled
from tests.helpers import ROOT
from zoo.leaderboard.board import read_board

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = [page for page in PAGES if page.read_text(encoding="utf-8").startswith("# Tutorial")]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in TUTORIALS], ids=lambda page: page.name
)
def test_the_python_examples_run(page, in_tmp, own_registries):
    names = {"__name__": "example"}
    exec("\n".join(examples(page)), names)
    assert {"zoo", "ess", "fft_conv"} & set(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_leaderboard_tables_are_those_of_the_committed_data(page):
    text = page.read_text(encoding="utf-8")
    assert filled(text) == text, "Run: python -m benchmarks.leaderboard_docs"


def test_the_brief_table_has_only_the_tasks_that_converged():
    assert filled("<!-- cpu briefly -->\n<!-- end -->").splitlines()[2] == "| mixer | recall | recall-40 |"


def test_the_readmes_figure_draws_each_figure_beside_its_mixer_and_the_cost_of_a_skipped_cell():
    board = read_board(RESULTS / "long")
    speech = long_figure.figure(board).axes[4:8]
    for cell in (cell for cell in board.cells if cell.task == "speech" and cell.scores):
        row = speech[0].yaxis.convert_units(cell.mixer)
        drawn = [bar.get_width() for axes in speech for bar in axes.patches if round(bar.get_center()[1]) == row]
        seconds, ess = cell.steps * cell.speed.step_ms / 1000, cell.ess.forward.entropy
        assert drawn == pytest.approx([cell.mean, seconds, cell.state_bytes / 1024, ess], rel=1e-3)
    assert sum(label.get_text().startswith("skipped: ") for label in speech[0].texts) == 1


@pytest.mark.parametrize("module", ["zoo", "zoo.mixers", "zoo.ops", "zoo.hf", "ess"])
def test_the_api_page_lists_every_public_name(module):
    section = (ROOT / "docs/api.md").read_text(encoding="utf-8").split(f"\n## `{module}`")[1].split("\n## ")[0]
    assert set(import_module(module).__all__) <= set(re.findall(r"`(\w+)`", section))


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1] == version


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^python3 .*pytest.*$", PAGES[0].read_text(encoding="utf-8"), re.M)[0]
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(encoding="utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
