from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near_with_grads, randn
from zoo.ops.carry import carry
from zoo.ops.gla.api import chunk_gla
from zoo.ops.mamba import native, spans, steps
from zoo.ops.mamba.api import selective_scan


def leaves(*tensors, dtype=torch.float64):
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def pick(choices, *shape):
    return torch.tensor(choices, dtype=torch.float64)[torch.randint(len(choices), shape)]


def gla(q, k, v, g, state=None, **options):
    """The output and the final state as one vector."""
    return torch.cat([result.flatten() for result in chunk_gla(q, k, v, g, initial_state=state, **options)])


def mamba(u, delta, A, B, C, D=None, z=None, state=None, **options):
    return torch.cat(
        [result.flatten() for result in selective_scan(u, delta, A, B, C, D, z, initial_state=state, **options)]
    )


@given(count=st.integers(2, 70))
def test_carry_matches_a_loop(count):
    x, decay = leaves(randn(count, 2, 3), torch.rand(count - 1, 2, 1))
    states = [x[0]]
    for row, factor in zip(x[1:], decay, strict=True):
        states.append(factor * states[-1] + row)
    assert_near_with_grads(carry(x, decay), torch.stack(states), [x, decay])


@pytest.mark.parametrize("length", [1, 31, 32, 33, 197])
@pytest.mark.parametrize("strength", [0.05, 5.0, 100.0])
@pytest.mark.parametrize("decay_shape", [(2, 2, 3), (1, 2, 1)])
def test_chunk_gla_matches_the_reference(length, strength, decay_shape):
    g = -strength * torch.rand(*decay_shape[:2], length, decay_shape[2]) ** 4
    tensors = leaves(randn(2, 2, length, 3), randn(2, 1, length, 3), randn(2, 2, length, 4), g, randn(2, 2, 3, 4))
    assert_near_with_grads(gla(*tensors), gla(*tensors, backend="reference"), tensors)


@pytest.mark.parametrize("decays", [4, 1])
def test_chunk_gla_under_decays_from_none_to_total_in_float32(decays):
    g = pick([0, 0, 0, -1e-3, -1, -80, -1e4, -1e30, -torch.inf], 2, 2, 100, decays)
    low = leaves(*randn(3, 2, 2, 100, 4), g, dtype=torch.float32)
    exact = leaves(*low)
    assert_near_with_grads(gla(*low), gla(*exact, backend="reference"), low, exact, 1e-5)


@pytest.mark.parametrize("length", [31, 64, 100])
def test_chunk_gla_at_the_bound_of_its_decays_in_float32(length):
    g = torch.cat([pick([0, -4, -4], 1, 2, length, 4), torch.full((1, 2, length, 4), -4.0)])
    low = leaves(*100 * randn(3, 2, 2, length, 4), g, dtype=torch.float32)
    exact = leaves(*low)
    assert_near_with_grads(gla(*low, min_g=-4.0), gla(*exact, backend="reference"), low, exact, 1e-5)


def mamba_inputs(length, batch=3):
    return (randn(batch, length, 4), torch.rand(batch, length, 4), -3 * torch.rand(4, 5), *randn(2, batch, length, 5))


@pytest.fixture(params=[(spans, 1), (spans, 2 * 16 * 20), (spans, 2**20), (steps, 40), (steps, 2**20)], ids=str)
def every_tiling(request, monkeypatch):
    form, states = request.param
    monkeypatch.setattr(native, "WIDE_STEP", 0 if form is steps else 2**30)
    monkeypatch.setattr(form, "MAX_STATES" if form is steps else "CPU_TILE_STATES", states)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 53])
def test_selective_scan_matches_the_reference(length, every_tiling):
    tensors = leaves(*mamba_inputs(length), randn(4), randn(3, length, 4), randn(3, 4, 5))
    options = {"delta_softplus": True, "causal": length != 17}
    assert_near_with_grads(mamba(*tensors, **options), mamba(*tensors, **options, backend="reference"), tensors)


def test_selective_scan_under_decays_from_none_to_total_in_float32(every_tiling):
    u, _, _, B, C = mamba_inputs(70)
    delta, A = pick([0, 1e-3, 1, 50], 3, 70, 4), pick([0, -1e-3, -1, -1e4], 4, 5)
    low = leaves(u, delta, A, B, C, dtype=torch.float32)
    exact = leaves(*low)
    assert_near_with_grads(mamba(*low), mamba(*exact, backend="reference"), low, exact, 1e-5)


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
    assert 0 < saved_numbers(partial(chunk_gla, min_g=-4.0), linear) < states / 4
    selective = leaves(*torch.rand(2, 1, length, width), -torch.rand(width, width), *randn(2, 1, length, width))
    assert 0 < saved_numbers(selective_scan, selective) < states / 4
