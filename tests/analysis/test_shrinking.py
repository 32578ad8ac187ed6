import json
import re

import pytest
import torch

import zoo
from tests.helpers import TINY, words
from zoo.analysis.truncate import smallest_rank
from zoo.training.trainer import Trainer

TEACHER = TINY | {"task.vocab": 10, "task.validation_examples": 128, "trainer.max_steps": 150, "trainer.batch_size": 32}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    settings = TEACHER | {"mixer.state_size": 8, "mixer.heads": 1, "trainer.lr": 2e-2}
    return zoo.train(mixer="gla", out=tmp_path_factory.mktemp("teacher"), **settings)


def training_losses(run):
    return [json.loads(line)["train"]["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_truncate_finds_the_smallest_rank_that_keeps_accuracy(teacher, zoo_command):
    code, out, _ = zoo_command("truncate", teacher.path, "keep=0.95")
    accuracies = {int(rank): float(score) for rank, score in re.findall(r"rank +(\d+) +accuracy +([\d.]+)%", out)}
    rank = int(re.search(r"examples is (\d+)", out)[1])
    assert code == 0
    assert accuracies[8] == pytest.approx(100 * teacher.validation["accuracy"], abs=0.06)
    assert accuracies[rank - 1] < 0.95 * accuracies[8] <= accuracies[rank]
    assert "TSS 8" in out
    assert 1 < float(re.search(r"([\d.]+) on average", out)[1]) < float(re.search(r"([\d.]+) at its peak", out)[1])
    with pytest.raises(ValueError, match="No rank can be told"):
        smallest_rank(teacher.path, {"keep": 0.01, "examples": 20})


def test_distillation_lowers_both_losses_and_gives_an_ordinary_run(teacher, zoo_command, in_tmp):
    code, out, _ = zoo_command("distill", teacher.path, "out=student", "trainer.max_steps=120", "trainer.eval_every=10")
    assert code == 0
    losses, student = training_losses(in_tmp / "student"), zoo.load("student")
    assert losses[3] < losses[0] / 2
    assert losses[-1] < 0.75 * losses[4]
    size = student.backbone.blocks[0].mixer.state_size
    assert size < 8
    assert f"The student gets {size};" in out
    assert torch.equal(student.head.weight, zoo.load(teacher.path).head.weight)
    code, out, _ = zoo_command("eval", "student")
    assert float(re.search(r"accuracy +([\d.]+)%", out)[1]) > 100 * teacher.validation["guessing"]
    assert zoo_command("audit", "student", "seconds=0.1", "untrained=false")[0] == code == 0


@pytest.mark.parametrize(
    "mixer", ["mamba", ["attention", "wla", "gated_deltanet"], ["mamba2", "retnet", "performer"]], ids=str
)
def test_a_stopped_distillation_ends_as_an_unbroken_one(mixer, in_tmp, monkeypatch):
    run = zoo.train(mixer=mixer, **TINY).path
    settings = {"state_size": 2, "trainer": {"max_steps": 6}}
    unbroken, step = zoo.distill(run, **settings), Trainer._take_steps

    def stop_at_three(self):
        step(self)
        if self.progress.step == 3 and self.config.teacher:
            self.interrupted.set()

    monkeypatch.setattr(Trainer, "_take_steps", stop_at_three)
    with pytest.raises(KeyboardInterrupt):
        zoo.distill(run, out="again", **settings)
    assert zoo.distill(run, out="again", **settings).test == unbroken.test
    with pytest.raises(ValueError, match="holds another run"):
        zoo.distill(zoo.train(mixer=mixer, **TINY | {"trainer.lr": 1e-3}).path, out="again", **settings)


@pytest.mark.parametrize("mixer", ["mamba3", "liquid_s4"])
def test_a_turning_state_is_distilled_into_a_smaller_one(mixer, in_tmp):
    teacher = zoo.train(mixer={"name": mixer, "state_size": 8}, **TINY)
    student = zoo.distill(teacher.path, state_size=4, trainer={"max_steps": 3})
    assert student.state_bytes < teacher.state_bytes
    assert student.test["loss"] == pytest.approx(teacher.test["loss"], rel=0.05)


@pytest.mark.parametrize("command", ["distill", "truncate"])
def test_a_mixer_without_a_fixed_state_is_refused(command, zoo_command):
    zoo_command("train", "mixer=hyena", "out=run", *words(TINY))
    code, _, errors = zoo_command(command, "run")
    assert code == 2
    assert "hyena is not computed by one" in errors


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["distill", "state_size=8"], "must be smaller"),
        (["distill", "state_size=0"], "state_size cannot be 0"),
        (["distill", "state_sise=2"], "Did you mean 'state_size'"),
        (["distill", "run=2"], "Unknown key 'run'"),
        (["truncate", "keep=2"], "keep cannot be 2"),
    ],
)
def test_bad_input_is_named(given, message, teacher, zoo_command):
    code, _, errors = zoo_command(given[0], teacher.path, given[1])
    assert code == 2
    assert message in errors


def test_the_teachers_folder_is_never_written_over(teacher, zoo_command):
    code, _, errors = zoo_command("distill", teacher.path, f"out={teacher.path}")
    assert code == 2
    assert "holds another run" in errors
