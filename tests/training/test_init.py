import random
import shutil

import pandas
import pytest
import torch

import zoo
from tests.helpers import TINY, WORDS, assert_near, write_images, write_tokenizer
from zoo.runs.run import Run
from zoo.training.step import Stepper

QUICK = {"trainer.max_steps": 3, "trainer.batch_size": 8}


@pytest.fixture
def table(in_tmp):
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=12)) + f" {n}" for n in range(90)]
    columns = {"text": texts, "label": ["no", "yes"] * 45, "other": ["x", "y"] * 45}
    pandas.DataFrame(columns).to_csv("table.csv", index=False)
    return "table.csv"


def pretrained(table, mixer="orchid", **task):
    task = {"name": "mlm", "path": table, "length": 16} | task
    return zoo.train(mixer=mixer, task=task, model={"dim": 16, "depth": 3}, out="base", **QUICK).path


def classify(table, **task):
    return {"name": "classify", "path": table, "target": "label"} | task


@pytest.mark.parametrize(("mixer", "task"), [("orchid", "mlm"), (["causal_orchid", "gla"], "lm")])
def test_a_classifier_starts_from_a_language_model(table, mixer, task):
    base = zoo.load(pretrained(table, mixer, name=task))
    run = Run.create({"init": "base", "task": classify(table)})
    model, tokens = run.initial_model().eval(), torch.tensor([[*b"the cat sat on a cat, at greater length"]])
    assert_near(model.features(tokens), base.features(tokens), 1e-6)
    assert str(run.transferred) == "Loaded: backbone, token embeddings. New: n-gram embeddings, head."


def test_the_tokenizer_comes_from_the_run_and_the_new_run_stands_alone(table, in_tmp, zoo_command):
    tokenizer = write_tokenizer(in_tmp / "tokenizer.json")
    base = zoo.load(pretrained(table, tokenizer=str(tokenizer)))
    tokenizer.unlink()
    words = ["train", "init=base", "task=classify", f"task.path={table}", "task.target=label", "trainer.max_steps=2"]
    assert "Loaded: backbone, token embeddings. New: head." in zoo_command(*words, "out=tuned")[1]
    assert "another tokenizer" in zoo_command(*words, "task.tokenizer=null")[2]
    shutil.rmtree("base")
    assert zoo.load("tuned").task.data_schema().inputs.tokenizer == base.task.inputs.tokenizer is not None
    assert len(zoo.predict("tuned", table)) == 90


def test_a_head_is_kept_only_for_the_same_classes(table):
    first = zoo.train(task=classify(table), model={"dim": 16}, **QUICK).path
    further, other = Run.create({"init": first}), Run.create({"init": first, "task.target": "other"})
    torch.testing.assert_close(further.initial_model().state_dict(), zoo.load(first).state_dict(), rtol=0, atol=0)
    assert not torch.equal(other.initial_model().head.weight, zoo.load(first).head.weight)
    assert other.transferred.new == ["head"]


def test_further_training_takes_new_batches_and_the_weights_are_its_identity(in_tmp):
    first = zoo.train(mixer="gla", **TINY, out="first").path
    runs = [Run.create({"mixer": "gla", **TINY}), Run.create({"init": first, "trainer.batch_size": 8})]
    assert runs[1].config.task == runs[0].config.task
    assert not torch.equal(*(Stepper(run, 8).batches[0].inputs for run in runs))

    further = zoo.train(init=first, **QUICK).path
    assert zoo.train(init=shutil.copytree(first, "moved"), **QUICK).path == further
    second = zoo.train(mixer="gla", **TINY, **{"trainer.lr": 1e-3}).path
    with pytest.raises(ValueError, match="they start from different weights"):
        zoo.train(init=second, out=further, **QUICK)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("mixer=hyena", "whose mixer stays"),
        ("model.dim=32", "does not fit"),
        ("model.depth=2", "does not fit"),
        ("task=lm", "needs a causal mixer"),
        ("init=nowhere", "is not a run folder"),
    ],
)
def test_what_cannot_be_taken_over_is_named(table, word, message, in_tmp, zoo_command):
    pretrained(table)
    assert message in zoo_command("train", "init=base", f"task.path={table}", word, "out=new")[2]
    assert not (in_tmp / "new").exists()


def test_what_was_held_out_is_not_dropped_unasked(table, zoo_command):
    pandas.read_csv(table)[:20].to_csv("held.csv", index=False)
    zoo.train(task=classify(table, test_path="held.csv"), model={"dim": 16}, seed=3, out="base", **QUICK)
    assert Run.create({"init": "base"}).config.seed == 3
    words = ["train", "init=base", f"task.path={table}", "task.target=label", "trainer.max_steps=1"]
    assert "held data out by task.test_path" in zoo_command(*words)[2]
    assert zoo_command(*words, "task.test_path=null")[0] == 0


def test_a_model_preset_beats_the_task_options_of_the_base(in_tmp):
    task = {"name": "cifar10", "path": write_images(in_tmp / "images")}
    zoo.train(mixer="identity", task=task, model={"dim": 128, "depth": 3}, out="base", **QUICK)
    options = Run.create({"init": "base", "model": "cifar10"}).config.task
    assert (options["stem"], options["flip"]) == (True, True)
