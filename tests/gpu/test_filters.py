"""The long convolutions: the staged kernels, on transposed views of (B, L, D) and on contiguous (B, D, L)."""

from functools import partial

import pytest
import torch

from tests.helpers import TOLERANCES, Watch, assert_near, assert_near_with_grads, check_kernel
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.fftconv.api import spectrum
from zoo.ops.fftconv.staged import launch as staged_launch
from zoo.ops.fftconv.staged import plan as staged_plan
from zoo.ops.precision import upcast
from zoo.utils.errors import InputError

KINDS = ["causal", "bidirectional", "circular", "dct", "dft"]
every_kind = pytest.mark.parametrize("kind", KINDS)
both_layouts = pytest.mark.parametrize("rows", [False, True], ids=["transposed", "contiguous"])


def run(kind, u, weights, pre=None, post=None, backend="triton"):
    if kind in ("dct", "dft"):
        return spectral_filter(u, weights, transform=kind, pre_gate=pre, post_gate=post, backend=backend)
    return fft_conv(u, weights, mode=kind, pre_gate=pre, post_gate=post, backend=backend)


def inputs(kind, device, length, dtype=torch.float32, *, per_sample=False, batch=2, width=2, taps=None, rows=False):
    """Transposed slices, as the mixers pass them, or contiguous `rows`."""
    taps = {"dct": length, "dft": length // 2 + 1}.get(kind, taps or (length * (1 + (kind == "bidirectional")) - 1) | 1)
    weights_dtype = torch.complex64 if kind == "dft" else torch.float32
    weights = torch.randn(*(batch,) * per_sample, width, taps, dtype=weights_dtype, device=device)
    u, pre, post = torch.randn(batch, length, 3 * width, device=device).to(dtype).mT.chunk(3, 1)
    if rows:
        u, pre, post = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (u, pre, post))
    return [u, weights if kind in ("dct", "dft") else weights / taps**0.5, pre, post]


def check(kind, tensors):
    check_kernel(partial(run, kind), tensors)


@every_kind
@pytest.mark.parametrize(
    ("dtype", "length", "per_sample"),
    [(torch.float32, 1, False), (torch.float32, 131, True), (torch.float16, 300, False), (torch.bfloat16, 35, True)],
)
def test_contiguous_rows(kind, dtype, length, per_sample, device):
    check(kind, inputs(kind, device, length, dtype, per_sample=per_sample, rows=True))


@every_kind
@pytest.mark.parametrize(
    ("dtype", "length", "width", "per_sample"),
    [
        (torch.float32, 1, 2, False),
        (torch.float32, 35, 3, True),
        (torch.float32, 258, 3, False),
        (torch.float16, 18, 20, False),
        (torch.bfloat16, 130, 70, True),
        (torch.bfloat16, 315, 2, True),
    ],
)
def test_stages(kind, dtype, length, width, per_sample, device):
    check(kind, inputs(kind, device, length, dtype, width=width, per_sample=per_sample))


@pytest.mark.parametrize(
    ("kind", "method", "radices"),
    [
        ("causal", "linear", (3, 4, 4)),
        ("bidirectional", "linear", (3, 4, 4)),
        ("dct", "factored", (5, 3, 3)),
        ("dft", "factored", (3, 3, 5)),
        ("dct", "chirp", (9, 8)),
        ("dft", "chirp", (5, 4, 4)),
    ],
)
def test_the_stages_of_long_transforms_at_a_small_size(kind, method, radices, device, monkeypatch):
    monkeypatch.setattr(staged_plan, "split_for", lambda *given: staged_plan.Split(method, radices))
    monkeypatch.setattr(staged_plan, "_spectral_plan", staged_plan._spectral_plan.__wrapped__)  # past the cache
    check(kind, inputs(kind, device, 45, batch=1))


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "dct", "dft"])
@pytest.mark.parametrize("length", [4098, 16_000, 131_074])
def test_long_stages(kind, length, gpu):
    check(kind, inputs(kind, gpu, length, torch.bfloat16, width=64, per_sample=kind in ("dct", "dft")))


@pytest.mark.parametrize(("kind", "per_sample"), [("causal", False), ("dct", False), ("dft", True)])
def test_a_staged_program_that_takes_several_samples(kind, per_sample, device, monkeypatch):
    monkeypatch.setattr(staged_launch, "MIN_PROGRAMS", 1)
    monkeypatch.setattr(staged_launch, "MAX_SAMPLES", 2)
    check(kind, inputs(kind, device, 20, batch=5, per_sample=per_sample))


def test_the_stages_copy_no_signal(device):
    u, response, pre, post = inputs("dct", device, 32, per_sample=True, width=4)
    tensors = [t.requires_grad_() for t in (u, response.mT.contiguous().mT, pre, post)]
    run("dct", *tensors)  # it makes the plan
    with Watch() as watch:
        y = run("dct", *tensors)
        grads = torch.autograd.grad(y, tensors, y.detach())
    assert not {"clone", "_to_copy", "mul"} & set(watch.names)
    assert all(tensor.mT.is_contiguous() for tensor in (y, *grads))


@both_layouts
@pytest.mark.parametrize("gates", [(False, False), (True, False), (False, True)])
def test_absent_gates_and_short_kernels(rows, gates, device):
    for kind, length in [("bidirectional", 35), ("circular", 20)]:
        u, kernel, *both = inputs(kind, device, length, taps=7, rows=rows)
        check(kind, [u, kernel, *(gate if kept else None for gate, kept in zip(both, gates, strict=True))])


@both_layouts
@pytest.mark.parametrize("kind", ["causal", "dct"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 3e4), (torch.bfloat16, 1e12), (torch.bfloat16, 1e-12)])
def test_any_range_survives_half_precision(rows, kind, dtype, scale, device):
    u, weights, *_ = inputs(kind, device, 300, dtype, batch=1, rows=rows)
    u, weights = (1 + u / 10) * scale, weights / scale
    assert_near(run(kind, u, weights), run(kind, u.double(), weights.double(), backend="reference"), TOLERANCES[dtype])


@both_layouts
def test_samples_of_zeros_and_of_nan_keep_to_themselves(rows, device):
    u, kernel, *_ = inputs("causal", device, 100, torch.float16, batch=3, rows=rows)
    u[0], u[1, :, 5] = 0, torch.nan
    y = run("causal", u, kernel)
    assert not y[0].any()
    assert y[1, :, 5:].isnan().all()
    assert_near(y[2:], run("causal", u[2:].double(), kernel, backend="reference"), TOLERANCES[torch.float16])


@both_layouts
def test_bfloat16_products_read_the_future_only_as_noise(rows, device):
    """Noise averages out over channels that differ by a factor. The fixed errors of rounded matrices would not."""
    length, width = 64, 512
    factors, signal = 1 + torch.rand(width, 1, device=device), torch.randn(width, length, device=device)
    u = torch.zeros(1, length, width, dtype=torch.bfloat16, device=device).mT
    u[0, :, length // 2] = factors[:, 0]
    y = run("causal", u.contiguous() if rows else u, signal[:1] * factors.flip(0))[0].double()
    y = y / (u[0, :, length // 2, None].double() * factors.flip(0))
    past = y[:, : length // 2]
    assert_near(y.mean(0)[length // 2 :], signal[0, : length // 2].double(), 2e-3)
    assert past.square().mean().sqrt() < 5e-3
    assert past.mean(0).square().mean().sqrt() < 2.5e-4


@both_layouts
def test_a_real_dft_response_and_half_precision_weights(rows, device):
    u, response, pre, post = inputs("dft", device, 36, torch.float16, rows=rows)
    check("dft", [u, response.real.half(), pre, post])


@pytest.mark.parametrize("kind", ["dct", "dft"])
@pytest.mark.parametrize(("length", "dtype"), [(1, torch.float32), (131, torch.bfloat16), (300, torch.float32)])
def test_the_conditioning_transform(kind, length, dtype, device):
    check_kernel(partial(spectrum, transform=kind), inputs(kind, device, length, dtype)[:1])


@pytest.mark.parametrize(
    ("dtype", "length", "message"), [(torch.float64, 8, "no float64"), (torch.float32, 262_145, "up to 262,144")]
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


@pytest.mark.xdist_group("large")
@both_layouts
@pytest.mark.parametrize("length", [4096, 16_384])
def test_offsets_past_32_bits(rows, length, gpu):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    u = torch.randn(2**31 // length // 64 + 16, 64, length, dtype=torch.bfloat16, device=gpu)
    u = u if rows else u.view(-1, length, 64).mT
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
