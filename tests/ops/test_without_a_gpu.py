"""What a CPU can show about the GPU paths."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import ROOT, assert_near_with_grads
from zoo.errors import InputError
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.carry import carry_
from zoo.ops.fftconv import tiled, transforms
from zoo.ops.fftconv.rows.any_length import through_taps
from zoo.ops.fftconv.rows.plan import LINEAR_MODES, longest, octave, plan_for
from zoo.ops.gla import fla, reference
from zoo.ops.gla.chunk import chunk_gla
from zoo.ops.selective_scan import spans as selective_scan

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that a block can have
KNOWN_SPILLS = {(80, "causal", 4096, "filter_backward"): 160}  # bytes a thread; the docs name it
LENGTHS = [2**power for power in range(8, 18)]
# Each case is (kind, length, dtype, per sample). The first two groups hold every tile and every outer pass.
CASES = {
    "bfloat16": [(kind, n, "bfloat16", kind == "dct") for n in LENGTHS for kind in ("causal", "dct")],
    "float32": [
        *(("causal", 2**power, "float32", False) for power in (8, 9, 10, 11, 13, 17)),
        ("dct", 1024, "float32", True),
    ],
    "other": [
        *((kind, n, "float16", kind == "dft") for n in (4096, 16_000) for kind in ("bidirectional", "circular", "dft")),
        *((kind, n, "float32", False) for n in (1024, 131_072) for kind in ("dct transform", "dft transform")),
        *(("causal", n, "bfloat16", True) for n in (4096, 262_144)),
    ],
    # The compiler turns each size of 1 into a constant, which the interpreter does not.
    "ones": [
        *((kind, 1, "float32", False, True) for kind in ("circular", "dct", "dft", "dct transform")),
        ("bidirectional", 2, "float16", False, True),
        ("bidirectional", 4608, "bfloat16", False, True),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("group", CASES)
def test_the_kernels_compile(capability, group):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.compile_fused", str(capability), json.dumps(CASES[group])]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    found = [(line["case"], kernel) for line in map(json.loads, printed.splitlines()) for kernel in line["kernels"]]
    assert len(found) >= 2 * len(CASES[group])
    for case, kernel in found:
        assert kernel["shared"] <= SHARED_MEMORY[capability], case
        assert kernel["tensor_cores"], case
        assert kernel["devices"] == ["meta"], case
        if group == "bfloat16":
            assert kernel["spilled"] <= KNOWN_SPILLS.get((capability, *case[:2], kernel["kernel"]), 0), case


@given(st.sampled_from(["causal", "dct"]), st.integers(1, 131_072), st.sampled_from([torch.float32, torch.bfloat16]))
def test_plans_cover_their_length(kind, length, dtype):
    plan = plan_for(kind, length, dtype)
    if kind in LINEAR_MODES:
        assert length <= plan.size < length + plan.rows * plan.cols
        assert plan.tile == plan_for(kind, octave(length), dtype).tile  # what the tuning table relies on
    elif plan is not None:
        assert (plan.size, plan.rows <= plan.tile[0], plan.cols <= plan.tile[1]) == (length, True, True)
    assert plan_for("causal", longest(dtype) + 1, dtype) is None


def test_triton_by_name_raises_where_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match=r"triton backend cannot run: .*(NVIDIA GPU|not installed)"):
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
        results = tiled.backward(tiled.forward(u, weights, u, u, kind), u, weights, u, u, kind)
        if kind in ("dct", "dft"):
            results.append(transforms.adjoint(transforms.analyse(u, kind), kind, length))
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
    transforms.adjoint(response, "dft", length)
    through_taps(lambda u, *_: u, u, response, None, None, "dft")
    assert len(ends) == 6
    assert not any(end.any() for end in ends)
    assert torch.equal(response, original)


def test_the_scans_do_not_launch_position_by_position():
    length = 16_384
    x, rate, key = meta(4, length, 128), meta(128, 16), meta(4, length, 16)
    with Launches() as mamba:
        y, checkpoints = selective_scan.forward(x, x, rate, key, key)
        selective_scan.backward(y, checkpoints, x, x, rate, key, key)
    with Launches() as gla:
        chunk_gla(*[meta(4, 4, length, 32)] * 4)
        carry_(meta(length // 64, 8), meta(length // 64 - 1, 8))  # what the scan's one opaque op runs
    for launches in (mamba, gla):
        assert 0 < launches.count < length / 32
        assert launches.mixed == []


def test_the_adapter_for_fla_against_its_plain_kernel(monkeypatch):
    from fla.ops.gla.naive import naive_recurrent_gla

    def kernel(q, k, v, g, scale):
        return naive_recurrent_gla(q * scale * q.shape[-1] ** 0.5, k, v, g)  # it has its own fixed scale

    monkeypatch.setattr(fla, "_kernel", lambda: kernel)
    tensors = [torch.randn(2, 3, 9, 4), torch.randn(2, 1, 9, 4), torch.randn(2, 3, 9, 5), -torch.rand(1, 3, 9, 1)]
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert_near_with_grads(fla.scan(*leaves), reference.recurrent_gla(*leaves), leaves, tolerance=1e-5)
    assert not fla.is_supported(leaves[0], leaves[2].bfloat16())


@pytest.mark.parametrize(
    ("batch", "capability", "served"),
    [(8, (8, 0), True), (16_384, (9, 0), False), (0, (9, 0), False), (8, (7, 5), False)],
)
def test_fla_gets_only_what_it_can_launch(batch, capability, served, monkeypatch):
    monkeypatch.setattr(fla, "_kernel", object)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    value = SimpleNamespace(is_cuda=True, device="cuda", dtype=torch.bfloat16, shape=(batch, 4, 64, 16))
    assert fla.is_supported(value, value) == served
