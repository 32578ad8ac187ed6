"""Orchid with a context, and Orchid in two dimensions."""

import copy

import numpy as np
import pytest
import scipy.fft
import torch
import torch.nn.functional as F

import ess
import zoo
from tests.helpers import VARIANTS, assert_near, assert_near_with_grads, build, randn
from zoo.mixers import Orchid2d
from zoo.mixers.orchid.domain import Domain

CONDITIONED = [variant for variant in VARIANTS if variant.startswith("orchid") and "none" not in variant]


def static(mixer, length):
    return mixer.static(Domain(mixer.transform, randn(1, length, 8), None, "auto")).mT


@pytest.mark.parametrize("variant", CONDITIONED)
def test_the_input_as_its_own_context_changes_nothing(variant):
    mixer, x = build(variant), randn(2, 11, 8, requires_grad=True)
    assert_near_with_grads(mixer(x, context=x), mixer(x), [x, *mixer.parameters()])


@pytest.mark.parametrize("variant", CONDITIONED)
@pytest.mark.parametrize("length", [1, 6, 13, 97])
def test_the_contexts_spectrum_is_resampled_by_frequency(variant, length):
    mixer, x, context = build(variant), randn(1, 12, 8), randn(1, length, 8)
    own = (mixer.realize(context).branches["main"][0].weights - static(mixer, length))[0].detach().numpy()
    got = (mixer.realize(x, context=context).branches["main"][0].weights - static(mixer, 12))[0]
    frequencies, known = np.arange(got.shape[1]) / 12, np.arange(own.shape[1]) / length
    if length < 12:
        expected = np.stack([np.interp(frequencies, known, channel) for channel in own])
    else:  # the mean under a tent around each bin
        tents = np.stack([np.interp(known, frequencies, one_hot) for one_hot in np.eye(len(frequencies))])
        expected = own @ tents.T / tents.sum(1)
    assert_near(got, torch.tensor(expected))


def test_a_block_passes_the_context_on():
    block, x, context = zoo.Block(build("orchid"), mlp="none").double(), randn(2, 12, 8), randn(2, 5, 8)
    assert_near(block(x, context=context), x + block.mixer(block.mixer_norm(x), context=context))


@pytest.mark.parametrize("variant", CONDITIONED)
def test_both_masks_give_each_sample_alone(variant):
    mixer, x, context = build(variant), randn(3, 10, 8), randn(3, 14, 8)
    mask, context_mask = (
        torch.arange(10) < torch.tensor([[10], [7], [7]]),
        torch.arange(14) >= torch.tensor([[5], [0], [14]]),
    )
    padded = context.masked_fill(~context_mask[..., None], torch.nan).requires_grad_()
    y = mixer(x, mask, context=padded, context_mask=context_mask)
    assert_near(y[0], mixer(x[:1], context=context[:1, 5:])[0])
    assert_near(y[1, :7], mixer(x[1:2, :7], context=context[1:2])[0])
    static = copy.deepcopy(mixer)
    static.conditioning = None
    assert_near(y[2, :7], static(x[2:, :7])[0])
    assert torch.equal(torch.autograd.grad(y.sum(), padded)[0].any(-1), context_mask)


def test_a_layer_with_a_context_is_audited():
    mixer, x, context = build("orchid"), randn(2, 12, 8), randn(2, 5, 8)
    expected = ess.entropy_ess(mixer.realize(x, context=context).branches["main"][0]).mean()
    assert ess.audit(mixer, {"x": x, "context": context}).average() == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"context must be \(2, length, 8\)"):
        mixer(x, context=context[:1])


@pytest.mark.parametrize("size", [(1, 1), (5, 4), (2, 9)])
def test_orchid2d_equals_its_equations_and_its_matrix(size):
    mixer, x = Orchid2d(6, (4, 3)).double(), randn(2, *size, 6, requires_grad=True)
    rows, columns = (torch.from_numpy(scipy.fft.dct(np.eye(n), axis=0, norm="ortho")) for n in size)

    def transform(z, matrix=torch.kron(rows, columns)):  # noqa: B008
        return (matrix @ z.flatten(1, 2)).unflatten(1, size)

    def short(conv, z):
        return F.conv2d(z.movedim(3, 1), conv.weight, conv.bias, padding=1, groups=conv.groups).movedim(1, 3)

    streams = mixer.in_proj(x)
    magnitudes = transform(mixer.space_norm(short(mixer.in_space, streams[..., 12:]))).abs()
    h0 = torch.einsum("di,dj->ijd", mixer.down(size[0]), mixer.across(size[1]))[None]
    response = transform(h0) + mixer.frequency_norm(short(mixer.in_frequency, magnitudes))
    g_out, g_in, v = short(mixer.short_conv, streams).chunk(3, -1)
    filtered = transform(response * transform(g_in * v), torch.kron(rows, columns).T) + mixer.skip * g_in * v
    leaves, found = [x, *mixer.parameters()], mixer.realize(x)
    assert_near_with_grads(mixer(x), mixer.out_proj(g_out * filtered), leaves)
    op, values = found.branches["main"]
    assert_near_with_grads(mixer(x), found.readout({"main": op.dense() @ values}), leaves)


def test_orchid2d_in_a_block_is_audited_and_runs_in_half_precision():
    block, x = zoo.Block(Orchid2d(8, 4)), torch.randn(2, 4, 5, 8)
    matrix = block.mixer.realize(block.mixer_norm(x)).branches["main"][0].dense()
    assert ess.audit(block, x).average() == pytest.approx(float(ess.entropy_ess(matrix).mean()), rel=1e-4)
    assert_near(copy.deepcopy(block).half()(x.half()), block(x), 1e-2)
    with torch.autocast("cpu", torch.bfloat16):
        low = block(x)
    assert_near(low, block(x), 5e-2)
    with pytest.raises(ValueError, match="batch, height, width, 8"):
        block(x[0])
    with pytest.raises(ValueError, match="Orchid2d takes no mask"):
        block(x, x[..., 0] > 0)
