"""Rows of a suite that start from a pretrained model, and the suite glue."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats import spearmanr
from sklearn import metrics

import zoo
from tests.helpers import board_in
from tests.pretrained.test_published_mixers import save_mamba
from zoo.data.codecs.numbers import spearman_correlation
from zoo.leaderboard import running
from zoo.leaderboard.suite import load_suite
from zoo.reporting.grouping import points_of
from zoo.runs.run import Run
from zoo.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Not trained on")  # CoLA and STS-B repeat some dev rows in train.tsv

# By task: its folder, the published rows of train.tsv and dev.tsv, and the places of its texts.
GLUE = {
    "cola": ("CoLA", 8551, 1043, [3]),
    "sst2": ("SST-2", 67349, 872, [0]),
    "mrpc": ("MRPC", 3668, 408, [3, 4]),
    "stsb": ("STS-B", 5749, 1500, [7, 8]),
    "rte": ("RTE", 2490, 277, [1, 2]),
}


@pytest.fixture
def board(in_tmp, files, zoo_command):
    """Run a suite on the pairs, and return its output and its cells by mixer."""

    def run(*words, **fields):
        task = {"task": "classify", "task.path": str(files / "pairs.csv"), "task.input": ["a", "b"]}
        settings = {"model.dim": 8, "trainer.max_steps": 4, "trainer.eval_every": 2}
        suite = {"budget": "fixed", "mixers": ["identity"], "tasks": {"pairs": task}, "settings": settings}
        Path("mine.yaml").write_text(yaml.safe_dump(suite | {"seeds": [0], "lrs": [1e-2]} | fields, sort_keys=False))
        code, out, errors = zoo_command("leaderboard", "suite=mine.yaml", "out=board", *words)
        if code:
            raise InputError(errors)
        return out, {cell["mixer"]: cell for cell in board_in(in_tmp / "board")["cells"]}

    return run


@pytest.fixture
def glue():
    if not (folder := Path(os.environ.get("ZOO_TEST_DATA", "none"), "glue")).is_dir():
        pytest.skip("ZOO_TEST_DATA has no glue")
    return folder


def test_a_pretrained_row_has_its_own_shape_rate_and_tokens(board, pretrained, monkeypatch):
    name = pretrained("bert")
    out, cells = board(f"add=[{name}]", lrs=[1e-2, 2e-2])
    assert (cells[name]["lr"], cells[name]["status"]) == (6e-4, "finished")
    assert cells["identity"]["lr"] in (1e-2, 2e-2)
    assert "‡" not in out
    table = zoo.results("board").set_index("mixer")
    assert table["model.dim"].to_dict() == {"identity": 8, name: 16}
    assert table["lr_is_tuned"].to_dict() == {"identity": True, name: False}
    for label, cell in cells.items():
        tokens = 32 * float(Run.open(table.path[label]).splits["train"].lengths.double().mean())
        assert cell["speed"]["tokens_per_second"] * cell["speed"]["step_ms"] / 1000 == pytest.approx(tokens, rel=0.01)

    monkeypatch.setattr(running, "run_job", lambda folder, job: pytest.fail(f"{job.title} is trained again"))
    assert board(f"add=[{name}]", lrs=[1e-2, 2e-2])[1] == cells


def test_a_converted_run_is_a_row_and_its_rates_are_tried(board, pretrained, files):
    brief = {"task": {"length": 32}, "trainer": {"max_steps": 2, "quiet": True}}
    zoo.convert(pretrained("bert"), mixer="orchid", text=files / "text.txt", out="converted", **brief)
    out, cells = board(mixers={"student": {"init": "converted"}}, pretrained_lrs=[1e-4, 1e-3])
    assert cells["student"]["lr"] in (1e-4, 1e-3)
    assert "init=converted" in cells["student"]["command"]
    assert "best on validation of pretrained_lrs" in out
    again = board("mixers=[./converted]", pretrained_lrs={"pairs": [1e-4, 1e-3]})[1]
    assert again["./converted"]["runs"] == cells["student"]["runs"]


def test_a_report_keeps_a_published_mixer_in_the_panel_of_its_task(board):
    save_mamba("mamba", "mamba")
    board("add=[hf:mamba]")
    assert [point.panel for point in points_of(zoo.results("board"), ["state_bytes"])] == ["pairs", "pairs"]


def test_a_task_is_shown_by_the_metric_that_the_suite_names(board):
    out, cells = board(metrics={"pairs": "mcc"}, seeds=[0, 1])
    assert cells["identity"]["scores"] == list(zoo.results("board").mcc)
    assert cells["identity"]["guessing"] == 0
    assert "Test mcc in %" in out
    with pytest.raises(InputError, match="ranked by: accuracy, mcc, f1"):
        board(metrics={"pairs": "spearman"})


def test_spearman_counts_ties_and_is_zero_for_a_constant():
    true = np.array([1.0, 2, 2, 9])
    assert spearman_correlation(true, np.array([0.0, 1, 2, 3])) == pytest.approx(0.9**0.5)
    assert spearman_correlation(true, np.ones(4)) == 0


def test_glue_asks_for_its_folder_and_its_models():
    with pytest.raises(InputError, match="needs data=DIR"):
        load_suite("glue", {"mixers": ["gla"]})
    with pytest.raises(InputError, match="needs the models to compare"):
        load_suite("glue", {"data": "glue"})


@pytest.mark.parametrize("task", GLUE)
def test_glues_files_are_read_exactly(task, glue):
    folder, *counts, places = GLUE[task]
    settings = load_suite("glue", {"data": str(glue), "mixers": ["identity"]}).settings_for("identity", task)
    run = Run.create(settings | {"task.max_length": None})
    records, expected = run.task.records, []
    for file, count in zip(("train.tsv", "dev.tsv"), counts, strict=True):
        lines = (glue / folder / file).read_text("utf-8").rstrip("\n").split("\n")[task != "cola" :]
        assert len(lines) == count
        expected += [records.schema.inputs.normalised(*(line.split("\t")[n] for n in places)) for line in lines]
    assert [records.array(row).tobytes().decode() for row in range(len(records.lengths))] == expected
    assert len(run.splits["test"]) == counts[1]
    steps_in_an_epoch = len(run.splits["train"]) / settings["trainer.batch_size"]
    assert settings["trainer.eval_every"] == pytest.approx(steps_in_an_epoch, rel=0.02)


def test_mrpc_may_start_with_a_byte_order_mark(glue, in_tmp):
    Path("MRPC").mkdir()
    for file in ("train.tsv", "dev.tsv"):
        Path("MRPC", file).write_text((glue / "MRPC" / file).read_text("utf-8-sig"), "utf-8-sig")
    run = Run.create(load_suite("glue", {"data": ".", "mixers": ["identity"]}).settings_for("identity", "mrpc"))
    assert (run.task.data_schema().roles.target, len(run.splits["test"])) == (("Quality",), 408)


def test_glue_ranks_by_its_metrics_and_prints_commands_that_run(glue, in_tmp, zoo_command):
    words = [f"data={glue}", "mixers=[identity]", "tasks=[mrpc,stsb]", "seeds=[0]", "lrs=[1e-2]", "model.dim=8"]
    code, out, errors = zoo_command("leaderboard", "suite=glue", *words, "trainer.max_steps=20", "out=board")
    assert code == 0, errors
    assert "Mean test score" in out
    mrpc, stsb = board_in(in_tmp / "board")["cells"]
    for cell, folder, place in ((mrpc, "MRPC", 0), (stsb, "STS-B", -1)):
        file = glue / folder / "dev.tsv"
        true = [float(line.split("\t")[place]) for line in file.read_text("utf-8").rstrip("\n").split("\n")[1:]]
        predicted = zoo.predict(f"board/runs/{cell['runs'][0]}", file).prediction.astype(float)
        expected = metrics.f1_score(true, predicted) if cell is mrpc else spearmanr(true, predicted).statistic
        assert cell["mean"] == pytest.approx(expected, abs=1e-3)
    words = shlex.split(mrpc["command"])
    assert zoo_command(*words[words.index("zoo") + 1 :], "out=again")[0] == 0
    assert list(zoo.results("again").f1) == pytest.approx(mrpc["scores"], abs=1e-5)
