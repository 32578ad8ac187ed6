"""What a CPU can show about the GPU paths."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import assert_near, assert_near_with_grads
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.delta import fla as delta_rule_fla
from zoo.ops.dispatch import hardware
from zoo.ops.fftconv import tiled
from zoo.ops.fftconv.api import spectrum
from zoo.ops.fftconv.staged import plan as staged
from zoo.ops.gla import fla, reference
from zoo.ops.gla.api import chunk_gla
from zoo.ops.mamba.api import selective_scan
from zoo.ops.shortconv.limits import why_too_wide
from zoo.utils.errors import InputError


def test_every_length_has_a_staged_plan():
    for length in [*range(1, 3000), *range(3000, staged.MAX_LENGTH, 97), 131_074, staged.MAX_LENGTH]:
        linear, (method, radices) = staged.split_for("causal", length).radices, staged.split_for("dct", length)
        assert length <= math.prod(linear) <= max(1.125 * length, length + 1024)
        assert math.prod(radices) >= length + length // 2 if method == "chirp" else math.prod(radices) == length
        assert max(linear[0], radices[0]) <= (staged.MAX_DENSE_LENGTH if method == "dense" else staged.MAX_FIRST_RADIX)


def by_stages(stages, x):
    """What the kernel does with a plan's tables, in torch. `x` is a vector."""
    for stage in stages:
        inside = (stage.sources >= 0) & (stage.sources < len(x))
        inputs = (x[stage.sources.clamp(0, len(x) - 1)] * inside).view(len(stage.matrices), -1, stage.sources.shape[1])
        outputs, written = (inputs @ stage.matrices.mT).view_as(stage.targets), stage.targets >= 0
        assert written.sum() == stage.length
        x = torch.full((stage.length,), torch.nan).index_put((stage.targets[written],), outputs[written])
    return x


@pytest.mark.parametrize("length", [514, 1103, 2050, 4098, 16_000, 16_386, 32_768, 131_074])
def test_the_staged_plans_of_long_transforms(length):
    """The interpreter takes minutes for these, so it runs plans of the same forms at a small size."""
    x, cpu = torch.randn(length), torch.device("cpu")
    plan = staged._spectral_plan.__wrapped__(cpu, "dct", length, torch.float32)
    assert_near(by_stages(plan.stages, x), spectrum(x.double()[None, None], "dct")[0, 0], 2e-6)

    plan = staged._linear_plan.__wrapped__(cpu, staged.split_for("causal", length).radices, False, False, torch.float32)
    taps = torch.randn(length // 2)
    both = fft_conv(torch.cat([x[: length // 2], 0 * taps]).double()[None, None], taps[None])[0, 0].float()
    a, b, c = (torch.view_as_complex(by_stages(plan.stages, z).view(-1, 2)) for z in (x[: length // 2], taps, both))
    assert_near(plan.gain * a * b, c, 2e-6)


def test_triton_by_name_raises_where_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match=r"triton backend cannot run filter: .*(NVIDIA GPU|not installed)"):
        fft_conv(torch.randn(1, 2, 8), torch.randn(2, 8), backend="triton")


class Launches(TorchDispatchMode):
    """Counts the ops that touch the meta device, which stands for a GPU, and those that mix it with another."""

    def __init__(self):
        super().__init__()
        self.count, self.mixed = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim}
        self.count += "meta" in devices and not op.is_view
        self.mixed += [op] * (len(devices) > 1)
        return op(*args, **(kwargs or {}))


def meta(*shape, **options):
    return torch.empty(*shape, device="meta", **options)


@pytest.mark.parametrize("kind", ["causal", "bidirectional", "circular", "dct", "dft"])
@pytest.mark.parametrize("length", [33, 601])
def test_the_torch_backend_stays_on_its_device(kind, length):
    u, weights = meta(2, 3, length), meta(2, 3, length // 2 + 1 if kind == "dft" else length)
    with Launches() as launches:
        results = list(
            tiled.backward(*tiled.forward(u, weights, u, u, kind=kind, save=True), u, weights, u, u, kind=kind)
        )
        if kind in ("dct", "dft"):
            results += torch.autograd.grad(spectrum(u.requires_grad_(), kind).abs().sum(), u)
    assert launches.count > 0
    assert launches.mixed == []
    assert all(result.is_meta for result in results)


@pytest.mark.parametrize("length", [1, 6, 7])
def test_irfft_gets_only_the_spectra_of_real_signals(length, monkeypatch):
    """For any other input, cuFFT's result is undefined."""
    irfft, ends = torch.fft.irfft, []

    def watched(spectrum, size, **options):
        ends.append(spectrum.imag[..., [0] if size % 2 else [0, -1]])
        return irfft(spectrum, size, **options)

    monkeypatch.setattr(torch.fft, "irfft", watched)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False))
    u = torch.randn(2, 3, length, requires_grad=True)
    response = torch.randn(2, 3, length // 2 + 1, dtype=torch.complex64)
    original = response.clone()
    for backend in ("torch", "reference"):
        spectral_filter(u, response, transform="dft", post_gate=u, backend=backend).sum().backward()
    spectrum(u, "dft").backward(response)
    assert len(ends) == 5
    assert not any(end.any() for end in ends)
    assert torch.equal(response, original)


def test_the_scans_do_not_launch_position_by_position():
    length = 16_384
    u, A, B = meta(4, length, 128, requires_grad=True), meta(128, 16), meta(4, length, 16)
    with Launches() as mamba:
        selective_scan(u, u, A, B, B)[0].sum().backward()
    with Launches() as gla:
        chunk_gla(*[meta(4, 4, length, 32)] * 4)
    for launches in (mamba, gla):
        assert 0 < launches.count < length / 32
        assert launches.mixed == []


def test_the_adapter_for_fla_against_its_plain_kernel(monkeypatch):
    from fla.ops.gla.naive import naive_recurrent_gla

    def kernel(q, k, v, g, scale, **states):
        return naive_recurrent_gla(q * scale * q.shape[-1] ** 0.5, k, v, g, **states)  # it has its own fixed scale

    monkeypatch.setattr(fla, "_kernel", lambda: kernel)
    tensors = [torch.randn(2, 3, 9, 5), torch.randn(2, 3, 9, 4), torch.randn(2, 1, 9, 4), -torch.rand(1, 3, 9, 1)]
    leaves = [tensor.requires_grad_() for tensor in (*tensors, torch.randn(2, 3, 4, 5))]
    got, expected = (torch.cat(scan(*leaves, min_g=None), dim=2) for scan in (fla.scan, reference.recurrent_gla))
    assert_near_with_grads(got, expected, leaves, tolerance=1e-5)


@pytest.mark.parametrize(
    ("batch", "dtype", "reason"),
    [(8, torch.bfloat16, None), (16_384, torch.bfloat16, "it takes up to"), (8, torch.float16, "it takes only")],
)
def test_fla_gets_only_what_it_can_launch(batch, dtype, reason):
    v = SimpleNamespace(is_cuda=True, dtype=dtype, shape=(batch, 4, 64, 16))
    assert str(fla.why_unsupported({"v": v, "q": v})).startswith(str(reason))


@pytest.mark.parametrize(
    ("capability", "triton", "fla_core", "decays", "reason"),
    [
        ((9, 0), "3.7.0", "0.6.2", 1, "Triton 3.7.1 or later"),
        ((9, 0), "3.6.0+git9844da95", "0.6.2", 1, "Triton 3.7.1 or later"),
        ((9, 0), "3.7.1", "0.5.2", 1, "None"),
        ((9, 0), "3.6.0", "0.6.2", 16, "None"),
        ((8, 0), "3.6.0", "0.10.0", 1, "None"),
        ((9, 0), "3.8.0", "0.5.1", 1, "fla-core 0.5.2 or later"),
    ],
)
def test_the_delta_rule_is_refused_where_fla_has_no_backward_pass(
    capability, triton, fla_core, decays, reason, monkeypatch
):
    monkeypatch.setattr(hardware, "package_version", {"triton": triton, "fla-core": fla_core}.get)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    v = SimpleNamespace(is_cuda=True, device=torch.device("cuda"), dtype=torch.bfloat16, shape=(2, 4, 64, 16))
    assert reason in str(delta_rule_fla.why_unsupported({"v": v, "q": v, "g": meta(2, 4, 64, decays)}))


@pytest.mark.parametrize(
    ("limit", "width", "element_size", "is_refused"),
    [
        (101_376, 8192, 4, True),
        (101_376, 4097, 4, True),
        (101_376, 4096, 4, False),
        (101_376, 8192, 2, True),
        (166_912, 8192, 4, False),
    ],
)
def test_a_norm_is_refused_by_the_gpus_shared_memory(limit, width, element_size, is_refused, monkeypatch):
    properties = SimpleNamespace(shared_memory_per_block_optin=limit)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    x = SimpleNamespace(device=torch.device("cuda"), shape=(2, 64, width), element_size=lambda: element_size)
    assert ("shared memory" in str(why_too_wide({"x": x, "then": "norm", "add": meta(64, width)}))) == is_refused
