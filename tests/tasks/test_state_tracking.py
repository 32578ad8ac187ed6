import itertools

import pytest
import torch

import zoo
from zoo.tasks.synthetic.state_tracking import Parity, Permutations
from zoo.training.api import evaluate_run


def test_parity_is_the_xor_of_the_bits_so_far():
    inputs, targets = Parity(length=9).sample(50, torch.Generator().manual_seed(0))
    assert targets.tolist() == [list(itertools.accumulate(bits, int.__xor__)) for bits in inputs.tolist()]
    assert inputs.float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("items", "moved", "shuffles"), [(3, None, 6), (5, None, 120), (5, 2, 11), (5, 3, 31)])
def test_a_target_is_the_order_after_all_shuffles_so_far(items, moved, shuffles):
    inputs, targets = Permutations(items=items, moved=moved, length=37).sample(60, torch.Generator().manual_seed(0))
    orders = list(itertools.permutations(range(items)))
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        order = range(items)
        for token, label in zip(tokens, labels, strict=True):
            order = tuple(order[place] for place in orders[token])
            assert order == orders[label]
    assert len(inputs.unique()) == shuffles


@pytest.mark.parametrize(
    ("options", "message"), [({"items": 7}, "from 2 to 6"), ({"moved": 1}, "a swap"), ({"length": 0}, "length must be")]
)
def test_an_impossible_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Permutations(**options)


def test_negative_eigenvalues_carry_parity_past_the_training_length(tmp_path):
    def late_accuracy(allowed):
        result = zoo.train(
            mixer={"name": "gated_deltanet", "allow_neg_eigval": allowed, "gate": "none"},
            task={"name": "parity", "length": 16, "validation_examples": 64, "test_examples": 256},
            model={"dim": 16, "depth": 1},
            trainer={"max_steps": 200, "warmup_steps": 10, "lr": 0.03, "target_accuracy": None},
            out=tmp_path / str(allowed),
        )
        return evaluate_run(result.path, {"task.length": 64})["test"]["details"]["accuracy_by_position"]["33-64"]

    assert late_accuracy(True) > 0.9
    assert late_accuracy(False) < 0.6
