import re
import shutil

import pytest

from tests.helpers import board_in
from zoo.leaderboard import jobs
from zoo.training import step, trainer
from zoo.training.api import evaluate_run


def converging(**trainer):
    """A task that attention solves soon."""
    trainer = {"eval_every": 10, "warmup_steps": 5, "patience": 4, "target_accuracy": 0.8, "max_steps": 200} | trainer
    task = {"task.vocab": 8, "task.length": 16, "task.queries": 4, "task.validation_examples": 64}
    return (
        task | {"task.test_examples": 64, "model.dim": 16} | {f"trainer.{key}": value for key, value in trainer.items()}
    )


def test_runs_end_solved_or_flat_and_a_higher_cap_extends_only_those_that_met_it(suite, zoo_command, in_tmp):
    fields = {"mixers": ["attention", "identity"], "lrs": [2e-2], "settings": converging(patience=8)}
    out, short = suite("trainer.max_steps=20", **fields)
    assert [(cell["improving"], cell["ranks"]) for cell in short.values()] == [(True, None)] * 2
    assert "A higher trainer.max_steps extends" in " ".join(out.split())

    _, cells = suite(**fields)
    attention, identity = cells.values()
    assert (attention["reached"], identity["reached"], attention["ranks"], identity["ranks"]) == (2, 0, [1, 1], [2, 2])
    assert 20 < attention["steps_to_target"] == attention["steps_taken"] < identity["steps_taken"] == 200
    assert (identity["at_guessing"], len(list(in_tmp.glob("board/runs/*")))) == (2, 4)
    assert f"({attention['steps_taken']})" in (in_tmp / "board/leaderboard.md").read_text(encoding="utf-8")
    out, later = suite("recall.trainer.max_steps=210", **fields, targets={"recall": 0.6})
    assert ("4 runs, of which 2 are done" in out, later["identity"]["steps_taken"]) == (True, 210)
    assert later["attention"]["steps_to_target"] < attention["steps_to_target"]
    code, _, errors = zoo_command("leaderboard", "suite=tiny.yaml", "out=board", "trainer.max_steps=20")
    assert (code, "Add recall.trainer.max_steps=210 " in errors) == (2, True)

    shutil.rmtree(in_tmp / "board")
    assert [cell["scores"] for cell in suite(**fields)[1].values()] == [attention["scores"], identity["scores"]]


def test_a_label_with_a_space_takes_settings_and_the_caption_counts_the_examples(suite):
    fields = {
        "mixers": ["identity"],
        "lrs": [1e-2],
        "tasks": {"my task": {"task": "recall"}},
        "lengths": {"my task": 32},
    }
    out, cells = suite("my task.trainer.max_steps=3", **fields)
    assert cells["identity"]["steps"] == 3
    assert re.search("chosen on 32 validation examples.*a seed has 32 examples", " ".join(out.split()))


def test_a_grid_that_is_far_too_low_is_widened(suite, in_tmp):
    fields = {"mixers": ["attention"], "lrs": [1e-5, 1e-4, 1e-3], "seeds": [0], "settings": converging()}
    cell = suite(**fields)[1]["attention"]
    trials = [run for run in board_in(in_tmp / "board")["runs"].values() if "trial" in run["job"]]
    assert sorted(run["config"]["trainer"]["lr"] for run in trials) == [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
    assert (cell["lr"] >= 1e-2, cell["is_solved"]) == (True, True)


def test_scores_by_length_are_those_of_zoo_eval_and_can_be_added_later(suite, in_tmp):
    fields = {"mixers": ["hyena"], "lrs": [2e-2], "seeds": [0], "settings": converging(max_steps=30)}
    suite(**fields)
    out, cells = suite(**fields, lengths={"recall": [16, 256]})
    (run,) = (in_tmp / "board/runs").iterdir()
    expected = {"16": cells["hyena"]["mean"], "256": evaluate_run(run, {"task.length": 256})["test"]["accuracy"]}
    assert cells["hyena"]["by_length"] == pytest.approx(expected, abs=1e-6)
    assert expected["16"] != expected["256"]
    for text in (out, *((in_tmp / f"board/leaderboard.{form}").read_text(encoding="utf-8") for form in ("html", "md"))):
        assert "Test score by length" in text


def test_the_cost_is_said_first_and_can_be_measured_without_training(suite, trained, in_tmp):
    fields = {"mixers": ["identity"], "settings": converging()}
    steps = 2 * 200 + 2 * 80
    assert f"up to {steps} steps on 0.4 million tokens" in suite("estimate=true", **fields)[0]
    assert (trained, (in_tmp / "board/runs").exists()) == ([], False)
    out, _ = suite(**fields)
    assert out.index("at the measured speeds") < out.index("1/4") < out.index("Timing the mixers")
    assert "Training takes" not in suite(**fields)[0]


def test_a_task_without_its_files_is_left_out_and_named(suite):
    out, _ = suite(
        mixers=["identity"], lrs=[1e-2], tasks={"recall": None, "rna": {"task": "classify", "task.path": "???"}}
    )
    assert "The task rna is left out: it needs rna.path=." in out


def test_a_folder_keeps_its_budget(suite, trained):
    suite("budget=fixed", mixers=["identity"], lrs=[1e-2])
    trained.clear()
    assert (suite(mixers=["identity"], lrs=[1e-2])[1]["identity"]["converges"], trained) == (False, [])


def test_an_extension_that_fails_leaves_the_scores_of_the_lower_cap(suite, monkeypatch):
    fields = {"mixers": ["hyena", "identity"], "lrs": [1e-2], "seeds": [0], "settings": converging(max_steps=10)}
    before = suite(**fields)[1]["hyena"]["scores"]
    with monkeypatch.context() as patch:
        patch.setattr(step, "learning_rate", lambda *_: 1e30)
        with pytest.raises(AssertionError, match="No mixer has a score"):
            suite("trainer.max_steps=20", **fields)
    cell = suite(**fields)[1]["hyena"]
    assert (cell["status"], cell["scores"]) == ("finished", before)


def test_a_failed_test_at_a_length_is_named_and_tried_again(suite, monkeypatch):
    fields = {"mixers": ["identity"], "lrs": [1e-2], "seeds": [0], "lengths": {"recall": 64}}
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "at_length", lambda *_, **__: [0] * 2**60)
        out, cells = suite(**fields)
    assert (cells["identity"]["status"], "no score by length: at 64, out of memory" in out) == ("finished", True)
    assert suite(**fields)[1]["identity"]["by_length"]["64"] > 0


def test_a_run_that_another_rule_stopped_stays_stopped_and_is_marked(suite, in_tmp, monkeypatch):
    fields = {"mixers": ["hyena"], "lrs": [2e-2], "seeds": [0], "settings": converging()}
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "has_levelled_off", lambda history, *_: len(history) == 2)
        suite(**fields)
    (in_tmp / "board/leaderboard.json").unlink()
    cell = suite(**fields)[1]["hyena"]
    assert (cell["steps_taken"], cell["improving"]) == (20, True)
