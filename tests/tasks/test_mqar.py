import json

import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import TINY
from zoo.scoring.breakdown import accuracies, count_by
from zoo.tasks.synthetic.mqar import MQAR

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_each_example_of_a_mix_has_one_of_the_numbers_of_pairs():
    task = MQAR(vocab=32, length=32, pairs=(2, 4, 8))
    inputs, targets = task.sample(600, torch.Generator().manual_seed(0))
    counts = (targets != -100).sum(1).tolist()
    for tokens, labels, pairs in zip(inputs.tolist(), targets.tolist(), counts, strict=True):
        dictionary = dict(zip(tokens[: 2 * pairs : 2], tokens[1 : 2 * pairs : 2], strict=True))
        assert labels == [-100] * 2 * pairs + [dictionary.get(token, -100) for token in tokens[2 * pairs :]]
    assert [counts.count(pairs) for pairs in (2, 4, 8)] == pytest.approx([200] * 3, abs=40)
    assert task.guessing(inputs, targets) == pytest.approx(3 / 14, abs=0.01)


@pytest.mark.parametrize(
    ("pairs", "message"), [((), "at least one number"), ((4, 0), "must be positive"), ((4, 32), "4 × pairs = 128")]
)
def test_impossible_pairs_are_named(pairs, message):
    with pytest.raises(ValueError, match=message):
        MQAR(pairs=pairs)


def test_accuracy_by_pairs_and_by_distance():
    inputs = torch.tensor([[1, 5, 1, 0, 0, 0, 0, 0], [1, 5, 2, 6, 2, 0, 1, 0], [3, 7, 0, 0, 3, 0, 0, 0]])
    targets = torch.full_like(inputs, -100)
    targets[0, 2], targets[1, 4], targets[1, 6], targets[2, 4] = 5, 6, 5, 7
    task, always_five = MQAR(vocab=8, length=8, pairs=(1, 2)), F.one_hot(torch.full_like(inputs, 5), 8).float()
    counts = []
    for rows in (slice(1), slice(1, 3)):
        counts += count_by(task.target_properties(inputs[rows], targets[rows]), always_five[rows], targets[rows])
    assert accuracies(counts) == {
        "accuracy_by_distance": {"2": 0.5, "3-4": 0, "5-8": 1},
        "accuracy_by_pairs": {"1": 0.5, "2": 0.5},
    }


def test_a_run_reports_both_and_is_scored_on_more_pairs(zoo_command, in_tmp):
    settings = [f"{key}={value}" for key, value in TINY.items()]
    code, out, _ = zoo_command("train", "mixer=gla", "task=mqar", "task.pairs=[2,4]", "out=run", *settings)
    details = json.loads((in_tmp / "run/result.json").read_text())["details"]
    assert (code, list(details["accuracy_by_pairs"])) == (0, ["2", "4"])
    assert list(details["accuracy_by_distance"]) == ["2", "3-4", "5-8", "9-16"]
    for printed in (out, zoo_command("eval", "run")[1]):
        assert f"by pairs  2: {details['accuracy_by_pairs']['2']:.1%}, 4: " in printed
        assert "by distance  2: " in printed

    code, out, err = zoo_command("eval", "run", "task.pairs=8")
    assert (code, "guessing scores 12.5%" in out, "17-32: " in out, "task.length=32" in err) == (0, True, True, True)
    assert "4 × pairs = 32, not 20" in zoo_command("eval", "run", "task.pairs=8", "task.length=20")[2]
    assert "task.pairs cannot be 'many'" in zoo_command("eval", "run", "task.pairs=many")[2]


def test_only_mqar_has_pairs(zoo_command):
    assert "task.pairs is for runs on mqar" in zoo_command("eval", zoo.train(**TINY).path, "task.pairs=8")[2]
