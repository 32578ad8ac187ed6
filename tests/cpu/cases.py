"""Calls of every CPU kernel, at awkward sizes and in awkward layouts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.helpers import assert_near
from zoo.ops import chunk_gla, delta_rule, fft_conv, selective_scan, short_conv, spectral_filter
from zoo.ops.activation.api import ACTIVATION
from zoo.ops.dispatch.choice import run
from zoo.ops.fftconv.api import padded_filter, spectrum
from zoo.ops.linear.api import LINEAR
from zoo.ops.norm.api import norm
from zoo.ops.precision import upcast
from zoo.ops.scan.api import linear_scan
from zoo.ops.shortconv.api import gated_short_conv, normed_short_conv

BATCHES = st.sampled_from([1, 2, 3, 9])
LENGTHS = st.one_of(st.integers(1, 40), st.sampled_from([63, 64, 65, 97, 130, 143, 257, 300]))
WIDTHS = st.sampled_from([1, 3, 15, 16, 17, 32, 33, 70])
STATE_SIZES = st.sampled_from([1, 3, 8, 16, 17, 35])


class Case(NamedTuple):
    op: object  # it takes the tensors and `backend`
    tensors: list  # the first is the signal. Any may be None


def laid_out(draw, *shape, dtype=torch.float32):
    """Noise that is contiguous, transposed, a slice of wider rows, or strided along both of its last axes."""
    layout = draw(st.sampled_from(["plain", "transposed", "sliced", "strided"])) if len(shape) > 1 else "plain"
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    if layout == "plain":
        return torch.randn(shape, dtype=dtype)
    wide = torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)
    return wide[..., -shape[-1] :] if layout == "sliced" else wide[..., 1::2]


def optional(draw, *shape):
    return laid_out(draw, *shape) if draw(st.booleans()) else None


def mask_or_none(draw, batch, length):
    return torch.rand(batch, length).index_fill(1, torch.tensor([0]), 0) < 0.7 if draw(st.booleans()) else None


@st.composite
def filters(draw):
    batch, width, length = draw(BATCHES), draw(WIDTHS), draw(LENGTHS | st.sampled_from([1000, 1031]))
    kind = draw(st.sampled_from(["causal", "bidirectional", "circular", "dct", "dft"]))
    taps = {"dct": length, "dft": length // 2 + 1}.get(kind) or draw(st.integers(1, 2 * length)) | (kind[0] == "b")
    dtype = torch.complex64 if kind == "dft" and draw(st.booleans()) else torch.float32
    weights = laid_out(draw, draw(st.sampled_from([1, batch])), width, taps, dtype=dtype)

    def op(u, weights, pre, post, backend):
        function, option = (spectral_filter, "transform") if kind[0] == "d" else (fft_conv, "mode")
        return function(u, weights, **{option: kind}, pre_gate=pre, post_gate=post, backend=backend)

    shape = batch, width, length
    return Case(op, [laid_out(draw, *shape), weights, optional(draw, *shape), optional(draw, *shape)])


@st.composite
def transforms(draw):
    """A transform and a filter, with each sample at its own length or at the whole."""
    (batch, width, length), kind = (draw(BATCHES), draw(WIDTHS), draw(LENGTHS)), draw(st.sampled_from(["dct", "dft"]))
    spans = torch.randint(length + 1, (batch, 2)).sort().values
    spans[0] = torch.tensor([0, length])
    inside = ((torch.arange(length) >= spans[:, :1]) & (torch.arange(length) < spans[:, 1:]))[:, None]

    def op(u, response, post, backend):
        y = padded_filter(u * inside, response, spans, transform=kind, post_gate=post, backend=backend)
        return y * inside, spectrum(u * inside, kind, backend, spans), spectrum(u, kind, backend)

    response = laid_out(draw, batch, width, length if kind == "dct" else length // 2 + 1)
    return Case(op, [laid_out(draw, batch, width, length), response, optional(draw, batch, width, length)])


@st.composite
def short_convs(draw):
    batch, length, taps = draw(BATCHES), draw(LENGTHS), draw(st.sampled_from([1, 2, 3, 4, 7, 20]))
    then, flag, number = draw(st.sampled_from(["plain", "gates", "norm"])), draw(st.booleans()), draw(st.integers(0, 1))
    width = draw(WIDTHS) * (3 if then == "gates" else 1) + (4 if then == "norm" else 0)
    options = {"past": draw(st.integers(0, taps - 1)), "mask": mask_or_none(draw, batch, length)}

    def op(x, weight, bias, gain, shift, add, backend):
        if then == "gates":
            return gated_short_conv(x, weight, bias, **options, post_gate=number, with_values=flag, backend=backend)
        if then == "norm":
            return normed_short_conv(
                x, weight, bias, **options, gain=gain, shift=shift, add=add, take_abs=flag, backend=backend
            )
        return short_conv(x, weight, bias, **options, silu=flag, backend=backend)

    of_the_norm = [*torch.randn(2, width), optional(draw, length, width)] if then == "norm" else [None] * 3
    return Case(
        op, [laid_out(draw, batch, length, width), laid_out(draw, width, 1, taps), torch.randn(width), *of_the_norm]
    )


@st.composite
def selective_scans(draw):
    shape, size = (draw(BATCHES), draw(LENGTHS), draw(WIDTHS | st.just(300))), draw(STATE_SIZES)
    options = {"delta_softplus": draw(st.booleans()), "causal": draw(st.booleans())}

    def op(*tensors, backend):
        return selective_scan(*tensors[:-1], initial_state=tensors[-1], **options, backend=backend)

    (batch, length, width), delta = shape, laid_out(draw, *shape)
    features = [-laid_out(draw, width, size).abs(), *(laid_out(draw, batch, length, size) for _ in range(2))]
    others = [optional(draw, width), optional(draw, *shape), optional(draw, batch, width, size)]
    return Case(op, [laid_out(draw, *shape), delta if options["delta_softplus"] else delta.abs(), *features, *others])


@st.composite
def linear_attentions(draw):
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(LENGTHS), draw(STATE_SIZES))
    width, reverse = draw(WIDTHS), draw(st.booleans())

    def shared(*axes):
        return laid_out(draw, *(1 if axis in axes and draw(st.booleans()) else size for axis, size in enumerate(shape)))

    def op(v, q, k, g, beta, state, backend):
        scan, inputs = (chunk_gla, [g]) if beta is None else (delta_rule, [beta, g])
        return scan(q, k, v, *inputs, initial_state=state, reverse=reverse, backend=backend)

    features = [shared(0, 1, 2), F.normalize(shared(1), dim=-1), -shared(0, 1, 2, 3).abs() / 4]
    beta = torch.rand(*shape[:3], 1) if draw(st.booleans()) else None
    return Case(op, [laid_out(draw, *shape[:3], width), *features, beta, optional(draw, *shape[:2], shape[3], width)])


@st.composite
def linear_scans(draw):
    shape, reverse = (draw(BATCHES), draw(LENGTHS), draw(WIDTHS)), draw(st.booleans())

    def op(x, g, state, backend):
        return linear_scan(x, g, state, reverse=reverse, backend=backend)

    return Case(op, [laid_out(draw, *shape), -laid_out(draw, *shape).abs() / 4, optional(draw, *shape[::2])])


@st.composite
def norms(draw):
    heads, width = draw(st.sampled_from([(), (1,), (3,)])), draw(WIDTHS) + 4
    shape, is_centred = (draw(BATCHES), draw(LENGTHS), *heads, width), draw(st.booleans())

    def op(x, weight, bias, gate, backend):
        return norm(x, weight, bias, gate=gate, is_centred=is_centred, eps=1e-5, backend=backend)

    return Case(op, [laid_out(draw, *shape), torch.randn(width), optional(draw, width), optional(draw, *shape)])


@st.composite
def activations(draw):
    function, width = draw(st.sampled_from(["sin", "gelu", "logsigmoid", "softplus"])), draw(WIDTHS)

    def op(x, scale, backend):
        return run(ACTIVATION, backend, x=x, scale=scale, function=function)

    return Case(op, [3 * laid_out(draw, draw(BATCHES), draw(LENGTHS), width), optional(draw, width)])


@st.composite
def linear_layers(draw):
    width, outputs = (draw(WIDTHS | st.sampled_from([64, 129, 400])) for _ in range(2))

    def op(x, weight, bias, backend):
        return run(LINEAR, backend, x=x, weight=weight, bias=bias)

    x = laid_out(draw, *draw(st.sampled_from([(), (9,)])), draw(LENGTHS), width)
    return Case(op, [x, laid_out(draw, outputs, width), optional(draw, outputs)])


CASES = {
    strategy.__name__: strategy()
    for strategy in (
        filters,
        transforms,
        short_convs,
        selective_scans,
        linear_attentions,
        linear_scans,
        norms,
        activations,
        linear_layers,
    )
}


def results(case, backend, change=lambda tensor: tensor):
    """The outputs and the gradients. `change` is applied to each input and to each output's gradient."""
    leaves = [None if tensor is None else change(tensor).detach().requires_grad_() for tensor in case.tensors]
    outputs, generator = tree_leaves(case.op(*leaves, backend=backend)), torch.Generator().manual_seed(0)
    noise = [torch.randn(y.shape, dtype=upcast(y, torch.float32).dtype, generator=generator) for y in outputs]
    grads = [change(dy).to(y.dtype) for y, dy in zip(outputs, noise, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf is not None], grads)]


def check(case, tolerance=2e-5, change=lambda tensor: tensor):
    """The kernel against the reference in float64, for each output and each gradient."""
    expected = results(case, "reference", lambda tensor: upcast(change(tensor), torch.float64))
    largest = max(exact.detach().abs().max() for exact in expected)
    for got, exact in zip(results(case, "numba", change), expected, strict=True):
        if exact.norm() > 0.03 * largest:
            assert_near(got, exact, tolerance)
        else:  # a sum that happens to cancel, or a tap out of reach
            assert (got - exact).norm() < 0.03 * tolerance * largest * exact.numel() ** 0.5
