"""Carrying a trained model to another length."""

import re

import pytest
import torch

import zoo
from tests.helpers import TINY, assert_near
from zoo.runs.lengths import at_length
from zoo.runs.run import Run
from zoo.training.api import evaluate_run

LONG_CONVOLUTIONS = ["orchid", "causal_orchid", "hyena", "m2", "ckconv", "s4d", "liquid_s4"]


@pytest.mark.parametrize("name", LONG_CONVOLUTIONS)
def test_a_stretched_filter_treats_a_drawn_out_input_alike(name):
    options = {"conditioning": "none"} if name == "orchid" else {"min_prefix": 2**20} if name == "causal_orchid" else {}
    options |= {"filter_frequency": 1.0} if name == "m2" else {}
    torch.manual_seed(0)
    mixer = zoo.create_mixer(name, dim=8, seq_len=512, **options).double()
    x = torch.randn(1, 4, 8, dtype=torch.float64).repeat_interleave(128, dim=1)

    def error(stretch):
        longer = zoo.create_mixer(name, dim=8, seq_len=512, filter_stretch=stretch, **options).double()
        longer.load_state_dict(mixer.state_dict())
        y, expected = longer(x.repeat_interleave(8, dim=1))[:, 512::1024], mixer(x)[:, 64::128]
        return (y - expected).norm() / expected.norm()

    with torch.no_grad():
        assert error(8) < min(0.05, error(1) / 8)


def test_eval_and_init_carry_a_run_alike_and_leave_it_as_it_was(in_tmp, zoo_command):
    result = zoo.train(**TINY | {"mixer": ["orchid", "gla"]})
    base, stored = Run.open(result.path), {file: file.read_bytes() for file in result.path.iterdir()}
    scored, tuned = at_length(base, 510), Run.create({"init": result.path, "task.length": 510})
    assert [spec.get("filter_stretch") for spec in tuned.config.mixers] == [512 / base.task.seq_len, None]
    inputs = scored.examples(2).inputs
    assert inputs.shape == (2, 512)
    assert_near(tuned.initial_model().eval()(inputs), scored.model(inputs))
    assert not torch.allclose(base.model(inputs), scored.model(inputs), atol=1e-3)

    code, out, _ = zoo_command("eval", str(result.path), "task.length=510", "trainer.eval_examples=3")
    assert (code, out.count("(3 examples")) == (0, 1)
    same = evaluate_run(result.path, {"task.length": base.config.task["length"]})
    assert same["test"] == pytest.approx(result.test)
    assert {file: file.read_bytes() for file in result.path.iterdir()} == stored

    longer = zoo.train(init=result.path, task={"length": 510}, trainer={"max_steps": 1, "batch_size": 2})
    back = at_length(Run.open(longer.path), base.config.task["length"])
    assert back.config.mixers[0]["filter_stretch"] == pytest.approx(1)


def test_more_text_is_not_stretched(in_tmp):
    (in_tmp / "book.txt").write_text(" ".join(map(str, range(3000))))
    task = {"name": "lm", "path": "book.txt", "length": 16}
    result = zoo.train(mixer="hyena", task=task, model={"dim": 8}, trainer="quick")
    longer = at_length(Run.open(result.path), 64)
    assert (longer.examples(1).inputs.shape[1], longer.config.mixers[0]["filter_stretch"]) == (64, 1)
    assert Run.create({"init": result.path, "task.length": 64}).config.mixers[0]["filter_stretch"] == 1


@pytest.mark.parametrize(("length", "message"), [("7", "must be even"), ("long", "task.length")])
def test_a_wrong_length_is_named(length, message, in_tmp, zoo_command):
    code, _, errors = zoo_command("eval", str(zoo.train(**TINY).path), f"task.length={length}")
    assert (code, message in errors) == (2, True)


def test_a_terminal_shows_how_far_the_scoring_is(zoo_command, monkeypatch):
    run = zoo.train(**TINY | {"trainer.quiet": False}).path
    assert zoo_command("eval", str(run), "task.length=64")[2] == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert re.search("Scoring the test data.*100%", zoo_command("eval", str(run), "task.length=64")[2])
