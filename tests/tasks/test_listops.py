import statistics

import pytest
import torch

import zoo
from zoo.tasks.synthetic.listops import ListOps

OPERATORS = {10: min, 11: max, 12: lambda digits: int(statistics.median(digits)), 13: lambda digits: sum(digits) % 10}


def parse(tokens, seen, depth=1):
    """Take one expression off the front and return its value. `seen` gets each operator's depth and arguments."""
    token = tokens.pop(0)
    if token < 10:
        return token
    arguments = []
    while tokens[0] != 14:
        arguments.append(parse(tokens, seen, depth + 1))
    tokens.pop(0)
    seen.append((depth, len(arguments)))
    return OPERATORS[token](arguments)


@pytest.mark.parametrize(("length", "depth", "most", "count"), [(2000, 10, 10, 20), (40, 4, 3, 300), (5, 2, 2, 300)])
def test_the_target_is_the_value_of_the_expression(length, depth, most, count):
    task, seen = ListOps(length=length, depth=depth, arguments=most), []
    inputs, targets = task.sample(count, torch.Generator().manual_seed(0))
    assert inputs.shape == (count, length)
    for tokens, target in zip(inputs.tolist(), targets.tolist(), strict=True):
        assert parse(tokens, seen) == target
        assert set(tokens) == {15}
        assert length // 4 < length - len(tokens) < length
    depths, arguments = zip(*seen, strict=True)
    assert (max(depths), set(arguments)) == (depth - 1, set(range(2, most + 1)))
    assert set(inputs.flatten().tolist()) == set(range(16))


def test_a_length_that_no_expression_reaches_is_refused():
    with pytest.raises(ValueError, match="hardly any expression has over 32 tokens"):
        ListOps(depth=2).load(0)


def test_a_run_masks_the_padding_and_beats_guessing(tmp_path):
    task = {"name": "listops", "length": 12, "validation_examples": 64, "test_examples": 500}
    splits = ListOps(length=12).load(0)
    for batch in (splits["test"], splits["train"](8, torch.Generator())):
        assert torch.equal(batch.mask, batch.inputs != 15)
    result = zoo.train(mixer="attention", task=task, model={"dim": 32}, trainer={"max_steps": 150}, out=tmp_path)
    assert result.test["accuracy"] > result.test["guessing"] + 0.15
