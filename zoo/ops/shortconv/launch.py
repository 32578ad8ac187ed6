"""Launch the Triton kernels of the short convolution. The arguments are those of `reference.fused`."""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv, next_power_of_2, rows
from zoo.ops.shortconv import kernels
from zoo.ops.shortconv.limits import STAGES

MIN_PROGRAMS = 1024  # enough to fill a large GPU; past that, runs get longer
MIN_STEPS, MAX_STEPS = 16, 64
CHANNELS, WARPS = 128, 4


def forward(x: Tensor, *inputs: Any, save: bool, with_values: bool = False, **options: Any) -> tuple[Outputs, Inputs]:
    *inputs_of_conv, shift, add = map(_contiguous, inputs)
    conv, tiles, settings = _describe(x, *inputs_of_conv, **options)
    has_gates = options["then"] == "gates"
    y = x.new_empty(conv.batch, conv.length, conv.width)
    post, values = (torch.empty_like(y) if wanted else None for wanted in (has_gates, with_values))
    programs = tiles * cdiv(conv.width, settings["CHANNELS"]) * (2 if has_gates else 1)
    kernels.forward[(programs,)](conv, shift, add, y, post, values, **settings)
    return tuple(output for output in (post, y, values) if output is not None), ()


def backward(grads: Any, saved: Inputs, x: Tensor, *inputs: Any, with_values: bool = False, **options: Any) -> Inputs:
    mask, weight, bias, gain, _, add = map(_contiguous, inputs)
    conv, tiles, settings = _describe(x, mask, weight, bias, gain, **options)
    has_gates, taps, grads = options["then"] == "gates", settings["TAPS"], tuple(map(_contiguous, grads))
    dpost, dy = grads[:2] if has_gates else (None, grads[0])
    dvalues = grads[2] if with_values else None
    dx = x.new_empty(x.shape)
    sums = x.new_empty(tiles, taps + (1 if gain is None else 3), x.shape[2], dtype=torch.float32)
    programs = tiles * cdiv(conv.width, settings["CHANNELS"]) * (3 if has_gates else 1)
    kernels.backward[(programs,)](conv, dy, dpost, dvalues, dx, sums, **settings)

    totals = sums.sum(0).to(weight.dtype)
    dgain, dshift = (None, None) if gain is None else totals[taps + 1 :]
    dadd = None
    if add is not None:
        dadd = (dy if mask is None else torch.where(mask[..., None], dy, 0)).sum(0, dtype=add.dtype)
    return dx, None, totals[:taps].T[:, None].contiguous(), totals[taps], dgain, dshift, dadd


SHORT_CONV = Passes(forward, backward)


def _describe(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    *,
    past: int,
    then: str,
    take_abs: bool = False,
    post_gate: int = 0,
) -> tuple[kernels.Conv, int, dict[str, Any]]:
    """Return the kernels' `Conv`, its number of tiles along the positions, and the launch's settings."""
    (batch, length, channels), taps = x.shape, weight.shape[-1]
    width = channels // 3 if then == "gates" else channels
    block = next_power_of_2(width) if then == "norm" else min(next_power_of_2(width), CHANNELS)
    # A thread moves 16 bytes at a time, unless it would run out of registers for its taps.
    per_thread = min(16 // x.element_size(), max(32 // next_power_of_2(taps), 1))
    warps = min(max(block // (32 * per_thread), WARPS), 32)
    runs = max(32 * warps * per_thread // block, 1)
    steps = min(max(x.numel() // (runs * block * MIN_PROGRAMS), MIN_STEPS), MAX_STEPS) // MIN_STEPS * MIN_STEPS
    settings = {"THEN": then, "ABS": take_abs, "POST_GATE": post_gate, "TAPS": taps, "RUNS": runs, "CHANNELS": block}
    conv = kernels.Conv(rows(x), mask, weight, bias, gain, batch, length, width, steps, past)
    return conv, cdiv(batch * cdiv(length, steps), runs), settings | {"STAGES": STAGES, "num_warps": warps}


def _contiguous(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()
