import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near_with_grads, randn
from zoo.ops.carry import carry
from zoo.ops.gla.chunk import chunk_gla
from zoo.ops.selective_scan import reference
from zoo.ops.selective_scan import spans as selective_scan


def leaves(*tensors, dtype=torch.float64):
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def pick(choices, *shape):
    return torch.tensor(choices, dtype=torch.float64)[torch.randint(len(choices), shape)]


@given(steps=st.integers(1, 70), reverse=st.booleans())
def test_carry_matches_a_loop(steps, reverse):
    x, decay = leaves(randn(steps, 2, 3), torch.rand(steps, 2, 1))
    rows, factors = (x.flip(0), decay[1:].flip(0)) if reverse else (x, decay[1:])
    states = [rows[0]]
    for row, factor in zip(rows[1:], factors, strict=True):
        states.append(factor * states[-1] + row)
    assert_near_with_grads(carry(x, decay, reverse), torch.stack(states[::-1] if reverse else states), [x, decay])


@pytest.mark.parametrize("length", [1, 31, 32, 33, 197])
@pytest.mark.parametrize("strength", [0.05, 5.0, 100.0])
@pytest.mark.parametrize("decay_shape", [(2, 2, 3), (1, 2, 1)])
def test_linear_scan_matches_the_reference(length, strength, decay_shape):
    log_decay = -strength * torch.rand(*decay_shape[:2], length, decay_shape[2]) ** 4
    tensors = leaves(randn(2, 2, length, 3), randn(2, 1, length, 3), randn(2, 2, length, 4), log_decay)
    assert_near_with_grads(chunk_gla(*tensors), reference.recurrent_gla(*tensors), tensors)


def test_linear_scan_under_decays_from_none_to_total_in_float32():
    log_decay = pick([0, 0, 0, -1e-3, -1, -80, -1e4, -1e30, -torch.inf], 2, 2, 100, 4)
    low = leaves(*randn(3, 2, 2, 100, 4), log_decay, dtype=torch.float32)
    exact = leaves(*low)
    assert_near_with_grads(chunk_gla(*low), reference.recurrent_gla(*exact), low, exact, 1e-5)


def mamba_inputs(length, batch=3):
    return (randn(batch, length, 4), torch.rand(batch, length, 4), -3 * torch.rand(4, 5), *randn(2, batch, length, 5))


@pytest.mark.parametrize("length", [1, 15, 16, 17, 53])
@pytest.mark.parametrize("tile_states", [1, 2 * 16 * 20, 2**20])
def test_selective_scan_matches_the_reference(length, tile_states, monkeypatch):
    monkeypatch.setattr(selective_scan, "CPU_TILE_STATES", tile_states)
    tensors = leaves(*mamba_inputs(length))
    assert_near_with_grads(selective_scan.selective_scan(*tensors), reference.selective_scan(*tensors), tensors)


def test_selective_scan_under_decays_from_none_to_total_in_float32():
    x, _, _, key, query = mamba_inputs(70)
    delta, rate = pick([0, 1e-3, 1, 50], 3, 70, 4), pick([0, -1e-3, -1, -1e4], 4, 5)
    low = leaves(x, delta, rate, key, query, dtype=torch.float32)
    exact = leaves(*low)
    assert_near_with_grads(selective_scan.selective_scan(*low), reference.selective_scan(*exact), low, exact, 1e-5)


def saved_numbers(scan, tensors):
    sizes = {}

    def record(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // tensor.element_size()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        scan(*tensors)
    return sum(sizes.values())


def test_neither_scan_keeps_a_state_per_position():
    length, width = 1024, 64
    states = length * width * width
    linear = leaves(*randn(3, 1, 1, length, width), -0.1 * torch.rand(1, 1, length, width))
    assert 0 < saved_numbers(chunk_gla, linear) < states / 4
    selective = leaves(*torch.rand(2, 1, length, width), -torch.rand(width, width), *randn(2, 1, length, width))
    assert 0 < saved_numbers(selective_scan.selective_scan, selective) < states / 4
