"""The short convolutions, RoPE and the selective scan."""

from functools import partial

import pytest
import torch

from tests.helpers import assert_near, check_kernel
from zoo.ops.activation import api as activation
from zoo.ops.mamba import launch as scan_launch
from zoo.ops.mamba.api import selective_scan
from zoo.ops.rope.api import apply_rope
from zoo.ops.shortconv import launch as conv_launch
from zoo.ops.shortconv.api import gated_short_conv, normed_short_conv, short_conv

# (batch, length, width, taps, dtype, masked). The widest has several blocks, and the longest several tiles.
CONVS = [
    (1, 1, 1, 3, torch.float32, False),
    (2, 2, 3, 7, torch.float32, True),
    (3, 37, 5, 1, torch.float32, True),
    (2, 35, 130, 3, torch.float32, False),
    (3, 50, 96, 4, torch.bfloat16, True),
    (2, 17, 16, 2, torch.float16, False),
]
every_conv = pytest.mark.parametrize(("batch", "length", "width", "taps", "dtype", "masked"), CONVS)


def conv_inputs(device, batch, length, width, taps, dtype, masked):
    """`x` is a slice of wider rows, with NaN where it is masked."""
    x, mask = torch.randn(batch, length, 2 * width, device=device).to(dtype)[..., width:], None
    if masked:
        mask = torch.rand(batch, length, device=device) < 0.8
        x[~mask] = torch.nan
    return [x, torch.randn(width, 1, taps, device=device), torch.randn(width, device=device)], mask


@every_conv
@pytest.mark.parametrize("silu", [False, True])
def test_the_short_convolution(batch, length, width, taps, dtype, masked, silu, device):
    tensors, mask = conv_inputs(device, batch, length, width, taps, dtype, masked)
    check_kernel(partial(short_conv, past=taps - 1 if silu else taps // 3, mask=mask, silu=silu), tensors)


@every_conv
def test_the_gated_convolution(batch, length, width, taps, dtype, masked, device):
    tensors, mask = conv_inputs(device, batch, length, 3 * width, taps, dtype, masked)
    options = {"post_gate": length % 2, "with_values": width != 3}
    check_kernel(partial(gated_short_conv, past=taps - 1, mask=mask, **options), tensors)


@pytest.mark.parametrize(("batch", "length", "width", "taps", "dtype", "masked"), CONVS[1:])
@pytest.mark.parametrize("in_frequency", [False, True])
def test_the_normed_convolution(batch, length, width, taps, dtype, masked, in_frequency, device):
    tensors, mask = conv_inputs(device, batch, length, width, taps, dtype, masked)
    tensors += [
        *torch.randn(2, width, device=device),
        torch.randn(length, width, device=device) if in_frequency else None,
    ]

    def op(x, weight, bias, gain, shift, add, backend):
        options = {"gain": gain, "shift": shift, "add": add, "take_abs": in_frequency}
        return normed_short_conv(x, weight, bias, past=taps // 2, mask=mask, backend=backend, **options)

    check_kernel(op, tensors)


def test_the_longest_runs(device, monkeypatch):
    monkeypatch.setattr(conv_launch, "MIN_PROGRAMS", 1)
    tensors, mask = conv_inputs(device, 2, 150, 128, 3, torch.float32, True)
    check_kernel(partial(short_conv, past=2, mask=mask), tensors)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 1, 2), torch.float32), ((2, 9, 3, 13), torch.float32), ((2, 35, 4, 64), torch.bfloat16)],
)
def test_rope(shape, dtype, device):
    x = torch.randn(*shape[:2], 3, *shape[2:], device=device).to(dtype)[:, :, 1]
    check_kernel(partial(apply_rope, start=100_000), [x])


def scan_inputs(device, batch, length, width, state_size, dtype):
    u, delta, z = torch.randn(batch, length, 3 * width, device=device).to(dtype).chunk(3, -1)
    B, C = torch.randn(batch, length, 2 * state_size, device=device).to(dtype).chunk(2, -1)
    A, state = -3 * torch.rand(width, state_size, device=device), torch.randn(batch, width, state_size, device=device)
    return [u, 3 * delta - 2, A, B, C, torch.randn(width, device=device), z, state]


def scan(*tensors, backend, causal=True, delta_softplus=True):
    options = {"causal": causal, "delta_softplus": delta_softplus, "backend": backend}
    return selective_scan(*tensors[:-1], initial_state=tensors[-1], **options)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, torch.float32),
        (2, 19, 5, 3, torch.float32),
        (1, 16, 20, 16, torch.bfloat16),
        (1, 9, 4, 70, torch.float16),
    ],
)
def test_the_selective_scan(sizes, causal, device):
    check_kernel(partial(scan, causal=causal), scan_inputs(device, *sizes))


@pytest.mark.parametrize("causal", [True, False])
def test_the_scan_in_segments(causal, device, monkeypatch):
    monkeypatch.setattr(scan_launch, "MIN_SEGMENT", 8)
    tensors = scan_inputs(device, 1, 43, 3, 4, torch.float32)
    check_kernel(partial(scan, causal=causal), [tensors[0], tensors[1] / 3 - 3, *tensors[2:]])  # a long memory


def test_the_bare_scan_under_decays_from_none_to_total(device):
    u, _, _, B, C, *_ = scan_inputs(device, 2, 20, 4, 4, torch.float32)
    delta = torch.tensor([0, 1e-3, 1, 50], device=device)[torch.randint(4, u.shape)]
    A = torch.tensor([0, -1e-3, -1, -1e4], device=device).repeat(4, 1)
    check_kernel(partial(scan, delta_softplus=False), [u, delta, A, B, C, None, None, None])


@pytest.mark.parametrize("delta", [-30, -7, -2.7, 0, 100])
def test_the_fused_softplus_keeps_small_steps(delta, device):
    one = torch.ones(1, 1, 1, device=device)
    y, _ = selective_scan(one, delta * one, -one[0], one, one, delta_softplus=True, backend="triton")
    assert_near(y, (delta * one).double().exp().log1p(), 5e-6)


def test_an_access_out_of_bounds_would_be_seen(device, monkeypatch):
    if device.type == "cuda":
        pytest.skip("only the interpreter checks addresses")
    monkeypatch.setattr(conv_launch, "rows", lambda x, rows=conv_launch.rows: rows(x)._replace(stride=5))
    with pytest.raises(Exception, match="out of bounds"):
        short_conv(torch.ones(1, 3, 4), torch.ones(4, 1, 2), torch.ones(4), past=1, mask=None, backend="triton")


@pytest.mark.parametrize("shape", [(1, 1), (33, 70), (64, 32)])
def test_the_filters_sine(shape, device, monkeypatch):
    monkeypatch.setitem(activation.MIN_NUMBERS, "sin", 0)
    check_kernel(activation.sine, [3 * torch.randn(shape, device=device), torch.randn(shape[1], device=device)])
