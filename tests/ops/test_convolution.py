import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near, assert_near_with_grads, randn
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.dispatch.choice import opaque_forward
from zoo.ops.fftconv import ragged, tiled
from zoo.ops.fftconv.api import spectrum
from zoo.ops.fftconv.bases import fast_size
from zoo.ops.fftconv.ragged import ragged_transform
from zoo.utils.errors import InputError

MODES = ["causal", "circular", "bidirectional"]
KINDS = [*MODES, "dct", "dft"]


def run(kind, u, weights, pre=None, post=None, backend="auto"):
    if kind in MODES:
        return fft_conv(u, weights, mode=kind, pre_gate=pre, post_gate=post, backend=backend)
    return spectral_filter(u, weights, transform=kind, pre_gate=pre, post_gate=post, backend=backend)


def inputs(kind, length, per_sample=True, taps=None, batch=2, width=3):
    taps = {"dct": length, "dft": length // 2 + 1}.get(kind, (taps or length) | (kind == "bidirectional"))
    dtype = torch.complex128 if kind == "dft" else torch.float64
    weights = randn(*(batch,) * per_sample, width, taps, dtype=dtype, requires_grad=True)
    u, pre, post = (randn(batch, width, length, requires_grad=True) for _ in range(3))
    return u, weights, pre, post


def by_definition(kind, u, weights, pre, post):
    """Sums over taps, and scipy's transform matrices."""
    z, length = u if pre is None else u * pre, u.shape[-1]
    if kind == "dct":
        basis = torch.from_numpy(scipy.fft.dct(np.eye(length), norm="ortho"))
        y = (z @ basis * weights) @ basis.T
    elif kind == "dft":
        spectrum = z.to(torch.complex128) @ torch.from_numpy(scipy.fft.rfft(np.eye(length))) * weights
        units = np.eye(length // 2 + 1)
        real, imaginary = (torch.from_numpy(scipy.fft.irfft(units * part, length)) for part in (1, 1j))
        y = spectrum.real @ real + spectrum.imag @ imaginary
    else:
        lags = torch.arange(weights.shape[-1]) - (weights.shape[-1] // 2 if kind == "bidirectional" else 0)
        source = torch.arange(length)[:, None] - lags
        in_reach = (source >= 0) & (source < length) | (kind == "circular")
        y = (z[..., source % length] * in_reach * weights[..., None, :]).sum(-1)
    return y if post is None else y * post


@given(
    kind=st.sampled_from(KINDS),
    length=st.integers(1, 40),
    taps=st.integers(1, 90),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_every_backend_matches_the_definition(kind, length, taps, switches):
    per_sample, has_pre, has_post = switches
    u, weights, pre, post = inputs(kind, length, per_sample, taps)
    tensors = [u, weights, pre if has_pre else None, post if has_post else None]
    leaves = [tensor for tensor in tensors if tensor is not None]
    for backend in ["torch", "reference"] + ["torch-fftconv"] * (kind in MODES):
        assert_near_with_grads(run(kind, *tensors, backend), by_definition(kind, *tensors), leaves)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 2, 127, 513, 514])
@pytest.mark.parametrize("per_sample", [False, True])
def test_awkward_lengths(kind, length, per_sample):
    tensors = inputs(kind, length, per_sample, width=2)
    assert_near_with_grads(run(kind, *tensors), by_definition(kind, *tensors), tensors)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [2, 11])
@pytest.mark.parametrize("per_sample", [False, True])
def test_uneven_tiles(kind, rows, per_sample, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE_POINTS", 1)
    monkeypatch.setattr(tiled, "CPU_TILE_MIN_ROWS", rows)
    tensors = inputs(kind, 9, per_sample, batch=5, width=5)
    assert_near_with_grads(run(kind, *tensors), by_definition(kind, *tensors), tensors)


@pytest.mark.parametrize("kind", KINDS)
def test_transposed_sliced_and_expanded_inputs(kind):
    leaves = [randn(2, 11, 6, requires_grad=True), randn(1, 3, 1, requires_grad=True), inputs(kind, 11, False)[1]]
    u, pre, post = leaves[0].mT[:, :3], leaves[0].mT[:, ::2], leaves[1].expand(2, 3, 11)
    tensors = u, leaves[2].expand(2, -1, -1), pre, post
    assert_near_with_grads(run(kind, *tensors), by_definition(kind, *tensors), leaves)


def test_a_real_dft_response_has_a_real_gradient():
    u, response = randn(2, 3, 8, requires_grad=True), randn(3, 5, requires_grad=True)
    assert_near_with_grads(run("dft", u, response), by_definition("dft", u, response, None, None), [u, response])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_low_precision_with_a_large_mean(kind, dtype, tolerance):
    u, weights, pre, post = (tensor.detach().real for tensor in inputs(kind, 301))
    low = [t.to(dtype).requires_grad_() for t in (u + 1000, weights / 100, 1 + pre / 10, post / 100)]
    exact = [tensor.detach().double().requires_grad_() for tensor in low]
    with torch.autocast("cpu", torch.bfloat16):  # must not lower the transform's precision
        y = run(kind, *low)
    assert y.dtype == dtype
    assert_near_with_grads(y, by_definition(kind, *exact), low, exact, tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_keeps_only_the_inputs(kind):
    tensors, saved = inputs(kind, 33), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()) or t, lambda t: t):
        run(kind, *tensors)
    assert saved == {tensor.data_ptr() for tensor in tensors}


@pytest.mark.parametrize("kind", KINDS)
def test_the_op_is_registered_correctly(kind):
    u, *others = inputs(kind, 6)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    transposed = u.detach().mT.contiguous().mT.requires_grad_()
    report = torch.library.opcheck(
        opaque_forward, ([transposed, *others], "filter", "xxxx", f"'kind': {kind!r}", "auto"), test_utils=checks
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("length", [1, 2, 7, 512, 513, 600])
def test_the_bare_transforms_match_scipy(length):
    z = randn(2, length, 3, requires_grad=True)
    basis = torch.from_numpy(scipy.fft.dct(np.eye(length), norm="ortho"))
    assert_near_with_grads(spectrum(z.mT, "dct"), z.mT @ basis, [z])
    basis = torch.from_numpy(scipy.fft.rfft(np.eye(length), norm="ortho"))
    assert_near_with_grads(spectrum(z.mT, "dft"), z.mT.to(basis.dtype) @ basis, [z])


@pytest.mark.parametrize("kind", ["dct", "dft"])
@pytest.mark.parametrize("longest_matrix", [0, 100], ids=["chirp", "matrix"])
def test_each_sample_of_a_padded_batch_has_its_own_transform(kind, longest_matrix, monkeypatch):
    monkeypatch.setattr(ragged, "MAX_MATRIX_LENGTH", longest_matrix)
    starts, ends = torch.tensor([0, 0, 17, 4, 5, 0]), torch.tensor([37, 20, 37, 5, 7, 0])
    inside = (torch.arange(37) >= starts[:, None]) & (torch.arange(37) < ends[:, None])
    x, response = randn(6, 37, 3, requires_grad=True), inputs(kind, 37, batch=6)[1]
    transform = ragged_transform(kind, starts, ends, 37, torch.float64)
    spectra, y = transform.analyse(x * inside[..., None]), transform.filter(x * inside[..., None], response.mT)
    assert not spectra[~transform.has_bin].any()
    got, expected = [], []
    for row, span in enumerate(map(slice, starts[:-1], ends[:-1])):
        alone = x[row, span].T[None]
        own = spectrum(alone, kind)
        assert_near(spectra[row][transform.has_bin[row]].T[None], own)
        got.append(y[row, span].T[None])
        expected.append(by_definition(kind, alone, response[row, :, : own.shape[-1]], None, None))
    assert_near_with_grads(torch.cat(got, -1), torch.cat(expected, -1), [x, response])


@pytest.mark.parametrize("kind", ["dct", "dft"])
def test_a_long_padded_batch_keeps_float32s_precision(kind):
    x, bounds = torch.randn(1, 50_000, 1), torch.tensor([[1000], [49_001]])
    x[:, :1000] = x[:, 49_001:] = 0
    expected = spectrum(x[:, 1000:49_001].double().mT, kind).mT
    assert_near(
        ragged_transform(kind, *bounds, 50_000, torch.float32).analyse(x)[:, : expected.shape[1]], expected, 2e-6
    )


@given(st.integers(1, 10**6))
def test_fft_sizes_are_smooth_and_close(least):
    size = fast_size(least)
    assert least <= size < 1.34 * least + 1
    assert size // (size & -size) in (1, 3, 5, 9, 125)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda u: fft_conv(u, randn(3, 4), mode="casual"), "Did you mean 'causal'"),
        (lambda u: fft_conv(u, randn(3, 4), mode="bidirectional"), "odd number of taps"),
        (lambda u: fft_conv(u, randn(4, 4)), r"kernel must be \(3, K\)"),
        (lambda u: fft_conv(u[0], randn(3, 4)), "u must be a float tensor"),
        (lambda u: fft_conv(u, randn(3, 4), pre_gate=u.mT), "pre_gate must be real and shaped like u"),
        (lambda u: fft_conv(u, randn(3, 4), backend="cufft"), "Unknown backend"),
        (lambda u: spectral_filter(u, randn(3, 8), transform="dft"), "has 5 bins"),
        (lambda u: spectral_filter(u, randn(3, 8), backend="torch-fftconv"), "cannot filter in the dct"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(randn(2, 3, 8))


def test_the_lag_convention():
    impulse = torch.tensor([[[0.0, 1, 0, 0]]])
    kernel = torch.tensor([[1.0, 2, 3]])
    assert_near(fft_conv(impulse, kernel), torch.tensor([[[0.0, 1, 2, 3]]]), 1e-6)
    assert_near(fft_conv(impulse, kernel, mode="bidirectional"), torch.tensor([[[1.0, 2, 3, 0]]]), 1e-6)
