import pytest
import torch

from tests.helpers import assert_near, assert_near_with_grads
from zoo.errors import InputError
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.dispatch.trial import TOLERANCES
from zoo.ops.fftconv.api import spectrum
from zoo.ops.fftconv.registered import filter_op, transform_op
from zoo.ops.fftconv.rows import launch
from zoo.ops.fftconv.rows.plan import plan_for
from zoo.ops.precision import upcast

KINDS = ["causal", "bidirectional", "circular", "dct", "dft"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def run(kind, u, weights, pre=None, post=None, backend="triton"):
    if kind in ("dct", "dft"):
        return spectral_filter(u, weights, transform=kind, pre_gate=pre, post_gate=post, backend=backend)
    return fft_conv(u, weights, mode=kind, pre_gate=pre, post_gate=post, backend=backend)


def inputs(kind, device, length, dtype=torch.float32, *, per_sample=False, batch=2, width=2, taps=None):
    """Transposed views, as the mixers pass them."""
    taps = {"dct": length, "dft": length // 2 + 1}.get(kind, taps or (length * (1 + (kind == "bidirectional")) - 1) | 1)
    weights_dtype = torch.complex64 if kind == "dft" else torch.float32
    weights = torch.randn(*(batch,) * per_sample, width, taps, dtype=weights_dtype, device=device)
    u, pre, post = (torch.randn(batch, length, width, device=device).to(dtype).mT for _ in range(3))
    return [u, weights if kind in ("dct", "dft") else weights / taps**0.5, pre, post]


def check(kind, tensors):
    low = [None if t is None else t.detach().requires_grad_() for t in tensors]
    exact = [None if t is None else upcast(t.detach(), torch.float64).requires_grad_() for t in tensors]
    y = run(kind, *low)
    assert y.dtype == low[0].dtype
    leaves = ([t for t in group if t is not None] for group in (low, exact))
    assert_near_with_grads(y, run(kind, *exact, backend="reference"), *leaves, TOLERANCES[y.dtype])


@every_kind
@pytest.mark.parametrize(("length", "per_sample"), [(1, False), (35, True), (1100, False)])
def test_float32_against_float64(kind, length, per_sample, device):
    assert (plan_for(kind, length, torch.float32).parts > 1) == (length == 1100)
    check(kind, inputs(kind, device, length, per_sample=per_sample))


@every_kind
@pytest.mark.parametrize(
    ("dtype", "length", "per_sample"),
    [(torch.float16, 300, False), (torch.bfloat16, 4096, True), (torch.bfloat16, 4608, True)],
)
def test_half_precision_against_float64(kind, dtype, length, per_sample, device):
    check(kind, inputs(kind, device, length, dtype, per_sample=per_sample, width=1))


@pytest.mark.parametrize("kind", ["circular", "dct", "dft"])
def test_a_length_with_no_small_factors(kind, device):
    assert plan_for(kind, 131, torch.float32) is None
    check(kind, inputs(kind, device, 131, per_sample=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "length"),
    [("causal", torch.float32, 131_072), ("dct", torch.bfloat16, 131_072), ("dct", torch.float16, 16_000)],
)
def test_the_longest(kind, dtype, length, device):
    check(kind, inputs(kind, device, length, dtype, batch=1, width=1))


@pytest.mark.parametrize("length", [35, 1100])
@pytest.mark.parametrize("gates", [(False, False), (True, False), (False, True)])
def test_absent_gates_and_short_kernels(length, gates, device):
    u, kernel, *both = inputs("bidirectional", device, length, taps=7, width=1)
    check("bidirectional", [u, kernel, *(gate if kept else None for gate, kept in zip(both, gates, strict=True))])


@pytest.mark.parametrize(("kind", "length"), [("causal", 35), ("dct", 35), ("dft", 1100)])
def test_a_program_that_takes_several_samples(kind, length, device, monkeypatch):
    monkeypatch.setattr(launch, "MIN_PROGRAMS", 1)
    monkeypatch.setattr(launch, "MAX_SAMPLES", 4)
    check(kind, inputs(kind, device, length, batch=6, width=1 if length > 35 else 2))


@pytest.mark.parametrize("kind", ["causal", "dct"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 3e4), (torch.bfloat16, 1e12), (torch.bfloat16, 1e-12)])
def test_any_range_survives_float16_products(kind, dtype, scale, device):
    u, weights, *_ = inputs(kind, device, 300, dtype)
    u, weights = (1 + u / 10) * scale, weights / scale
    assert_near(run(kind, u, weights), run(kind, u.double(), weights.double(), backend="reference"), TOLERANCES[dtype])


def test_rows_of_zeros_and_of_nan_stay_in_their_rows(device):
    u, kernel, *_ = inputs("causal", device, 300, torch.float16, batch=3)
    u[0], u[1, :, 5] = 0, torch.nan
    y = run("causal", u, kernel)
    assert not y[0].any()
    assert y[1, :, 5:].isnan().all()
    assert_near(y[2:], run("causal", u[2:].double(), kernel, backend="reference"), TOLERANCES[torch.float16])


def test_a_real_dft_response_and_half_precision_weights(device):
    u, response, pre, post = inputs("dft", device, 36, torch.float16)
    check("dft", [u, response.real.half(), pre, post])


@pytest.mark.parametrize("kind", ["dct", "dft"])
@pytest.mark.parametrize("length", [1, 36, 131, 1100])
def test_the_conditioning_transform(kind, length, device):
    z = inputs(kind, device, length)[0].requires_grad_()
    exact = z.detach().double().requires_grad_()
    assert_near_with_grads(spectrum(z, kind, "triton"), spectrum(exact, kind, "torch"), [z], [exact], 1e-5)


@pytest.mark.parametrize("kind", ["dct", "dft"])
def test_the_ops_are_registered_correctly(kind, device):
    u, weights, pre, post = (t.requires_grad_() for t in inputs(kind, device, 35, per_sample=True))
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for op, arguments in ((filter_op, (u, weights, pre, post, kind)), (transform_op, (u, kind, 35, False))):
        assert set(torch.library.opcheck(op, (*arguments, "triton"), test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("dtype", "length", "message"), [(torch.float64, 8, "no float64"), (torch.float32, 131_073, "up to 131,072")]
)
def test_what_the_backend_cannot_do_is_refused(dtype, length, message, device):
    with pytest.raises(InputError, match=message):
        run("causal", *inputs("causal", device, length, dtype))


@every_kind
@pytest.mark.parametrize("backend", ["torch", "reference"])
@pytest.mark.parametrize("length", [35, 1024, 4096])
def test_cufft_agrees_with_the_cpu(kind, backend, length, gpu):
    """The other tests take their oracle from the GPU too, so they would not see cuFFT differ."""
    low = [t.requires_grad_() for t in inputs(kind, gpu, length, per_sample=True, width=64)]
    exact = [upcast(t.detach().cpu(), torch.float64).requires_grad_() for t in low]
    y = run(kind, *low, backend=backend).cpu()
    assert_near_with_grads(y, run(kind, *exact, backend="reference"), low, exact, 1e-5)


@pytest.mark.parametrize("length", [4096, 16_384])
def test_offsets_past_32_bits(length, gpu):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    u = torch.randn(2**31 // length // 64 + 16, 64, length, dtype=torch.bfloat16, device=gpu)
    kernel = torch.randn(64, length, device=gpu)
    expected = run("causal", u[-1:].double(), kernel, backend="reference")
    assert_near(run("causal", u, kernel)[-1:], expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_cuda_graph_replays_both_passes(backend, gpu):
    tensors = [t.requires_grad_() for t in inputs("dct", gpu, 35, per_sample=True)]

    def both_passes():
        y = run("dct", *tensors, backend=backend)
        return y.detach(), *torch.autograd.grad(y, tensors, y.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes()
    with torch.cuda.graph(graph):
        captured = both_passes()
    tensors[0].detach().normal_()
    graph.replay()
    for got, expected in zip(captured, both_passes(), strict=True):
        assert_near(got, expected, 1e-6)
