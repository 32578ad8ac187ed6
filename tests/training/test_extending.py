"""Runs on a constant schedule, which stop when they level off and can go on."""

import pytest
import torch

import zoo
from tests.helpers import TINY
from zoo.runs.folder import RunFolder
from zoo.tasks.synthetic.recall import Recall
from zoo.training import step
from zoo.training.trainer import Trainer


def train(steps, out=None, **trainer):
    trainer = {"schedule": "constant", "max_steps": steps, "eval_every": 5, "warmup_steps": 4} | trainer
    return zoo.train(out=out, **TINY | {"mixer": "hyena"} | {f"trainer.{key}": value for key, value in trainer.items()})


def test_an_extended_run_is_the_unbroken_one(in_tmp):
    short, extended, unbroken = train(10), train(20), train(20, "unbroken")
    assert (short.path, extended.steps, extended.test) == (extended.path, 20, unbroken.test)
    assert short.steps == 10
    torch.testing.assert_close(zoo.load(extended.path).state_dict(), zoo.load("unbroken").state_dict(), rtol=0, atol=0)
    folder = RunFolder(extended.path)
    assert ([row["lr"] for row in folder.read_metrics()], folder.read_config()["trainer"]["max_steps"]) == (
        [6e-3] * 4,
        20,
    )


def test_a_run_is_not_shortened_nor_lost_when_it_cannot_go_on(in_tmp):
    result = train(10)
    with pytest.raises(ValueError, match="has taken 10 steps"):
        train(5)
    (result.path / "checkpoint.pt").unlink()
    with pytest.raises(ValueError, match="cannot go on without its checkpoint"):
        train(20)
    assert train(10) == result
    assert (result.path / "model.safetensors").exists()


def test_an_extension_that_diverges_leaves_the_earlier_result(in_tmp, monkeypatch):
    result = train(10)
    weights = (result.path / "model.safetensors").read_bytes()
    monkeypatch.setattr(step, "learning_rate", lambda *_: 1e30)
    with pytest.raises(ValueError, match="diverged"):
        train(20)
    assert (train(10), (result.path / "model.safetensors").read_bytes()) == (result, weights)


def test_a_cosine_is_not_extended(in_tmp):
    train(10, "run", schedule="cosine")
    with pytest.raises(ValueError, match="max_steps is 10 there and 20 here"):
        train(20, "run", schedule="cosine")
    with pytest.raises(ValueError, match=r"another run: trainer.schedule is cosine there and constant here\."):
        train(10, "run")


def test_a_sweep_over_the_steps_of_one_run_is_refused(zoo_command, in_tmp):
    code, _, errors = zoo_command("train", "-m", "trainer.schedule=constant", "trainer.max_steps=5,10")
    assert (code, "a longer run extends a shorter" in errors, list(in_tmp.iterdir())) == (2, True, [])


def test_a_run_that_has_levelled_off_stops_for_good(in_tmp, monkeypatch):
    monkeypatch.setattr(Recall, "guessing", lambda *_: -1)
    result = train(100, lr=1e-9, patience=3)
    assert (result.steps, result.levelled_off) == (20, True)
    assert train(200, lr=1e-9, patience=3) == result
    assert train(10, "rising", patience=3).levelled_off is False


@pytest.mark.parametrize(("schedule", "steps"), [("constant", 45), ("cosine", 35)])
def test_the_warm_up_uses_up_no_patience(in_tmp, monkeypatch, schedule, steps):
    monkeypatch.setattr(Recall, "guessing", lambda *_: -1)
    result = train(200, lr=1e-9, patience=3, warmup_steps=30, schedule=schedule)
    assert (result.steps, result.levelled_off) == (steps, True)


def test_a_run_at_guessing_goes_on_however_flat(in_tmp):
    result = train(40, lr=1e-9, patience=3)
    assert (result.steps, result.levelled_off) == (40, False)


def test_a_run_that_is_extended_levels_off_where_an_unbroken_one_does(in_tmp, monkeypatch):
    noise = torch.randn(400, generator=torch.Generator().manual_seed(0)).tolist()

    def noisy_scores(self, split):
        return {"loss": 1.0, "accuracy": 0.7 + 0.002 * noise[self.progress.step]}, {}

    monkeypatch.setattr(Trainer, "_evaluate", noisy_scores)
    unbroken = train(200, "unbroken", patience=3, eval_every=2)
    assert (unbroken.levelled_off, unbroken.steps > 20) == (True, True)
    assert train(unbroken.steps - 2, patience=3, eval_every=2).levelled_off is False
    assert train(200, patience=3, eval_every=2).steps == unbroken.steps
