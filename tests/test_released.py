"""What each release stored must open in this one. The files lie in `released`, beside `ZOO_TEST_DATA`."""

import json
import re
import shutil
import subprocess
import warnings

import pandas as pd
import pytest
import safetensors.torch
import torch

import ess
import zoo
from tests.helpers import ROOT, assert_near
from zoo.leaderboard import running
from zoo.runs.run import Run
from zoo.training.api import evaluate_run

FIRST, SECOND = RELEASES = ["777c587", "d39c251"]


@pytest.fixture(params=RELEASES)
def release(request, real_data, in_tmp, monkeypatch):
    copy = shutil.copytree(real_data.parent / "released" / request.param, in_tmp / "release")
    monkeypatch.chdir(copy)  # its paths are relative
    return copy


def test_every_run_gives_its_outputs(release):
    stored = safetensors.torch.load_file(release / "outputs.safetensors")
    finished = {result.parent.name for result in release.glob("runs/*/result.json")}
    names = finished - {file.stem for file in release.glob("predictions/*.csv")}
    assert 2 * len(names) == len(stored) > 0
    for name in names:
        assert_near(zoo.load(f"runs/{name}")(stored[f"{name}.input"]), stored[f"{name}.output"], 1e-4)


@pytest.mark.parametrize("why_no_numba", ["as in that release", None])
def test_the_unfinished_run_resumes(why_no_numba, release, zoo_command, monkeypatch):
    """400 steps amplify round-off, so the run ends as in that release only with the same backend and processor."""
    monkeypatch.setattr("zoo.ops.dispatch.backends.why_no_numba", lambda: why_no_numba)
    run, words = release / "runs/unfinished", (release / "unfinished.args").read_text().split()
    code, out, _ = zoo_command("train", f"out={run}", *words)
    assert (code, "Resuming from step 201" in out) == (0, True)
    result, then = (json.loads(file.read_text()) for file in (run / "result.json", release / "unfinished.result.json"))
    assert result["steps"] == then["steps"]
    tolerance = 0.02 if why_no_numba and result["hardware"] == then["hardware"] else 0.5
    assert result["test"]["loss"] == pytest.approx(then["test"]["loss"], rel=tolerance)


def test_the_audit_opens(release):
    report = ess.Report.load(release / "audit/ess.json")
    assert 1 < report.average("entropy") < report.average("ceiling")


def test_the_leaderboard_continues_without_training(release, zoo_command, monkeypatch):
    board = release / "board/leaderboard.json"
    runs = json.loads(board.read_text())["runs"]
    monkeypatch.setattr(running, "run_job", lambda *job: pytest.fail("It trains again."))
    assert zoo_command("leaderboard", f"suite={release / 'suite.yaml'}", f"out={board.parent}")[0] == 0
    assert json.loads(board.read_text())["runs"] == runs
    assert not (board.parent / "runs").exists()


@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_every_run_gives_its_predictions(release, zoo_command):
    for name, file in json.loads((release / "predictions/inputs.json").read_text()).items():
        assert zoo_command("predict", f"runs/{name}", file, f"out={name}.csv")[0] == 0
        now, then = pd.read_csv(f"{name}.csv"), pd.read_csv(f"predictions/{name}.csv")
        pd.testing.assert_frame_equal(now, then, rtol=1e-4)


@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_the_exported_model_gives_the_predictions_of_its_run(release):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    import zoo.hf  # noqa: F401

    model = AutoModelForSequenceClassification.from_pretrained("exported")
    records = (release / "files/reads.fasta").read_text().split(">")[1:]
    sequences = ["".join(record.splitlines()[1:]) for record in records]
    logits = model(**AutoTokenizer.from_pretrained("exported")(sequences, padding=True, return_tensors="pt")).logits
    assert_near(logits.softmax(-1), torch.tensor(pd.read_csv("predictions/reads.csv")[["plain", "rich"]].values), 1e-4)


@pytest.mark.parametrize("release", [FIRST], indirect=True)
@pytest.mark.parametrize("name", ["cifar10", "speech", "lm", "mlm"])
def test_a_run_on_real_data_knows_its_files_and_gives_its_scores(name, release, real_data):
    path = real_data.parent / Run.open(run := release / "runs" / name).folder.read_config()["task"]["path"]
    assert Run.open(run, {"task.path": path}).has_its_data()
    then = json.loads((run / "result.json").read_text())["test"]
    now = evaluate_run(run, {"task.path": path})["test"]
    assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-4)


@pytest.mark.parametrize("commit", RELEASES)
def test_the_python_examples_of_a_releases_docs_run(commit, in_tmp, own_registries):
    def git(*words):
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, encoding="utf-8").stdout

    if not (pages := git("ls-tree", "-r", "--name-only", commit, "README.md", "docs").split()):
        pytest.skip(f"This checkout lacks the commit {commit}")
    texts = [git("show", f"{commit}:{page}") for page in pages if page.endswith(".md")]
    programs = [re.findall(r"```python\n(.*?)```", text, re.S) for text in texts]
    for examples in programs:
        exec("\n".join(examples), {"__name__": "example"})
    assert sum(map(len, programs)) >= 10


@pytest.mark.parametrize("release", [SECOND], indirect=True)
@pytest.mark.parametrize("name", ["base", "reads", "texts", "assay", "wide", "series"])
def test_a_run_on_records_keeps_its_splits(name, release):
    then = json.loads((release / "runs" / name / "result.json").read_text())["test"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        now = evaluate_run(f"runs/{name}", {})["test"]
    assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-4)


@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_what_an_older_run_was_trained_on_is_not_scored(release, zoo_command):
    result = json.loads((release / "runs/assay/result.json").read_text())
    held_out = result["validation"]["examples"] + result["test"]["examples"]
    assert f"({held_out} examples" in zoo_command("eval", "runs/assay", "files/assay.csv")[1]
    (release / "files/assay.csv").rename("moved.csv")
    assert "those records cannot be left out" in zoo_command("eval", "runs/assay", "moved.csv")[2]
