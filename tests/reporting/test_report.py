import csv
import shutil
from itertools import product

import pandas as pd
import pytest
import yaml

import zoo
from tests.helpers import ROOT, TINY, board_in, words, write_images
from zoo.reporting.figure import draw
from zoo.reporting.grouping import points_of
from zoo.reporting.table import as_latex, rows_of


def table_of(**axes):
    """Runs of every combination, whose accuracy is a tenth of the state size, and a point more for each seed."""
    axes = {"mixer": ["gla"], "task": ["mqar"], "seed": [0, 1, 2], "mixer.state_size": [2]} | axes
    table = pd.DataFrame(product(*axes.values()), columns=list(axes))
    size = table["mixer.state_size"]
    return table.assign(
        accuracy=size / 10 + table.seed / 100,
        state_bytes=100 * size,
        ess=size + table.seed,
        params=900,
        short_conv="3",
        lr_is_tuned=False,
    )


@pytest.mark.parametrize(
    ("axes", "x", "expected"),
    [
        ({"mixer": ["a", "b"], "mixer.state_size": [2, 8]}, "state_bytes", {("mqar", "a"), ("mqar", "b")}),
        ({"trainer.lr": [1, 2], "mixer.state_size": [2, 8]}, "ess", {("mqar", "gla, lr=1"), ("mqar", "gla, lr=2")}),
        (
            {"trainer.lr": [1, 2], "mixer.state_size": [2, 8]},
            "trainer.lr",
            {("mqar", f"gla, state_size={n}") for n in (2, 8)},
        ),
        ({"task.pairs": [4, 8]}, "state_bytes", {("mqar, pairs=4", "gla"), ("mqar, pairs=8", "gla")}),
        ({"task.pairs": [4, 8]}, "task.pairs", {("mqar", "gla")}),
        ({"mixer.seq_len": [8, 9]}, "mixer", {("mqar", "gla, seq_len=8"), ("mqar", "gla, seq_len=9")}),
        ({"plugins": ["old", "new"]}, "mixer", {("mqar", "gla, plugins=old"), ("mqar", "gla, plugins=new")}),
    ],
)
def test_only_seeds_are_averaged(axes, x, expected):
    points = points_of(table_of(**axes), [x])
    assert {(point.panel, point.line) for point in points} == expected
    assert all(list(point.runs.seed) == [0, 1, 2] for point in points)


def test_the_figure_and_the_table_hold_the_means_and_the_range():
    points = points_of(table_of(mixer=["50%_a&b"], **{"mixer.state_size": [8, 2]}), ["state_bytes"])
    (axes,) = draw(points, ["state_bytes"], {"mqar": "accuracy"}).axes
    assert axes.lines[0].get_xydata().round(6).tolist() == [[200, 21], [800, 81]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1].round(6)) == {20, 22, 80, 82}
    latex = as_latex(rows_of(points, ["state_bytes"], {"mqar": "accuracy"}))
    assert r"50\%\_a\&b & state\_size=8 & 900 & 800 & 3 & 81.0 $\pm$ 1.0 & 3 \\" in latex


def test_a_sweep_becomes_a_table_and_a_figure(zoo_command, in_tmp):
    zoo_command("train", "-m", "mixer=gla", "trainer.lr=0.001,0.01", "seed=0,1", *words(TINY), "out=sweep")
    runs = zoo.results("sweep", "sweep")
    assert sorted(runs.name) == [f"gla lr={lr} seed={seed}" for lr in (0.001, 0.01) for seed in (0, 1)]
    for run in runs.to_dict("records"):
        again = zoo.train(mixer="gla", seed=run["seed"], out=run["path"], **TINY, **{"trainer.lr": run["trainer.lr"]})
        assert (run["loss"], run["params"], run["total_ess"]) == (
            again.test["loss"],
            again.params,
            again.ess["forward"]["total"],
        )
    status, printed, _ = zoo_command("report", "sweep", "out=figure")
    assert (status, "lr=0.01" in printed) == (0, True)
    assert len(list(csv.DictReader((in_tmp / "figure/runs.csv").open()))) == 4
    for wrong, message in [("x=stat_bytes", "Did you mean 'state_bytes'"), ("y=mixer", "must be a number")]:
        assert message in zoo_command("report", "sweep", wrong, "out=figure")[2]
    (in_tmp / "figure/runs.csv").unlink()
    assert "would be overwritten" in zoo_command("report", "sweep", "out=figure")[2]
    edited = shutil.copytree(runs.path[0], "edited") + "/result.json"
    (in_tmp / edited).write_text((in_tmp / edited).read_text().replace('"loss": ', '"loss": 1'))
    assert list(zoo.results("sweep", "edited")["repeat"]) == [1, 1, 1, 1, 2]
    assert "no finished run" in zoo_command("report", "figure", "out=figure")[2]


def test_grids_of_mixers_and_tasks_give_lines_and_points(zoo_command, in_tmp):
    suite = {
        "mixers": {"=gla": {"mixer": "gla", "grid": {"mixer.state_size": [2, 4]}}},
        "tasks": {"recall": {"grid": {"task.vocab": [10, 20]}}},
        "settings": TINY,
        "seeds": [0],
        "lrs": [0.01],
        "mean": True,
    }
    (in_tmp / "grid.yaml").write_text(yaml.safe_dump(suite))
    status, printed, _ = zoo_command("leaderboard", "suite=grid.yaml", "out=board")
    runs = zoo.results("board")
    assert status == 0
    assert {(point.panel, point.line) for point in points_of(runs, ["task.vocab"])} == {
        ("recall", f"=gla, state_size={size}") for size in (2, 4)
    }
    mean = 100 * runs.accuracy[runs["mixer.state_size"] == 4].mean()
    assert f"=gla, state_size=4 {mean:.1f}" in " ".join(printed.split())
    zoo_command("report", "board", "out=figure")
    assert {row["mixer"] for row in csv.DictReader((in_tmp / "figure/runs.csv").open())} == {"'=gla"}
    (in_tmp / "twice.yaml").write_text(
        yaml.safe_dump(suite | {"tasks": {"mqar": {"task.pairs": 2, "grid": {"task.pairs": [4]}}}})
    )
    assert "both in its grid and beside it" in zoo_command("leaderboard", "suite=twice.yaml")[2]
    assert "seeds=[0,1,2]" in zoo_command("leaderboard", "suite=grid.yaml", "seeds=3")[2]


def test_copies_of_the_data_share_a_panel_and_other_data_does_not(in_tmp):
    shutil.copytree(write_images(in_tmp / "images"), "copy")
    write_images(in_tmp / "more", count=12)
    for mixer, path in [("gla", "images"), ("identity", "copy"), ("identity", "more")]:
        zoo.train(mixer=mixer, task={"name": "cifar10", "path": path}, model={"dim": 16}, trainer={"max_steps": 1})
    panels = pd.Series([point.panel for point in points_of(zoo.results("runs"), ["mixer"])])
    assert sorted(panels.value_counts()) == [1, 2]


def test_a_board_alone_gives_its_scored_runs():
    folder = ROOT / "benchmarks/results/ablations"
    scores = zoo.results(folder).groupby("mixer").accuracy.apply(sorted).to_dict()
    assert scores == {cell["mixer"]: sorted(cell["scores"]) for cell in board_in(folder)["cells"]}
