"""Launch the forward and backward passes of a filter and of a transform on a GPU.

Tensors come as (B, D, L), and are worked on as (B, L, D).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.fftconv.circle import around_a_circle
from zoo.ops.fftconv.staged import kernels
from zoo.ops.fftconv.staged.kernels import Side
from zoo.ops.fftconv.staged.plan import BLOCK, Plan, Stage, plan_for
from zoo.ops.launching import cdiv, next_power_of_2, rows
from zoo.ops.precision import common_dtype, upcast

MIN_PROGRAMS = 1024  # enough to fill a large GPU; past that, a program takes several samples
MIN_SHARING, MAX_SAMPLES = 8, 16  # samples in a program


def filter_forward(
    u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str, save: bool
) -> tuple[Outputs, Inputs]:
    u, dtype = u.mT, common_dtype(u, pre, post)
    plan, gains = _plan(kind, u, dtype), _gains(weights, kind, u.shape[1])
    halfway = _analyse(plan.outer, u, gate_in=_transposed(pre))
    y = u.new_empty(u.shape, dtype=dtype)
    ungated = halfway.new_empty(y.shape) if save and post is not None else None
    _synthesise(plan.outer, _inner(plan, halfway, gains)[0], y, gate_out=_transposed(post), twin=ungated)
    return (y.mT,), (halfway, gains, ungated)


def filter_backward(
    grads: Outputs, saved: Any, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str
) -> Inputs:
    (halfway, gains, ungated), u, dy = saved, u.mT, grads[0].mT
    plan = _plan(kind, u, dy.dtype).without_errors()
    du = u.new_empty(u.shape)
    dpre, dpost = (None if gate is None else gate.new_empty(u.shape) for gate in (pre, post))
    dhalfway = _analyse(plan.outer, dy, gate_in=_transposed(post), partner=ungated, product=dpost)
    dhalfway, dgains = _inner(plan, dhalfway, gains, halfway)
    assert dgains is not None
    _synthesise(plan.outer, dhalfway, du, gate_out=_transposed(pre), twin=dpre, gate_twin=None if pre is None else u)
    return du.mT, _weights_grad(dgains, weights, kind, u.shape[1]), _transposed(dpre), _transposed(dpost)


def transform_forward(x: Tensor, *, kind: str, save: bool) -> tuple[Outputs, Inputs]:
    spectrum = _analyse(_plan(kind, x.mT, x.dtype).stages, x.mT)
    if kind == "dct":
        return (spectrum.to(x.dtype).mT,), ()
    return (_from_pairs(spectrum * _one_sided(spectrum, x.shape[-1])).mT,), ()


def transform_backward(grads: Outputs, saved: Inputs, x: Tensor, *, kind: str) -> Inputs:
    grad, dx = grads[0].mT, x.new_empty(x.mT.shape)
    if kind == "dft":
        grad = _to_pairs(grad)
        grad = grad * _one_sided(grad, x.shape[-1])
    _synthesise(_plan(kind, dx, x.dtype).stages, grad, dx)
    return (dx.mT,)


FILTER = Passes(filter_forward, filter_backward, saves=True)
CIRCULAR_FILTER = around_a_circle(FILTER)
TRANSFORM = Passes(transform_forward, transform_backward)


def _plan(kind: str, x: Tensor, dtype: torch.dtype) -> Plan:
    """Return the plan for signals like `x`. A spectrum can overflow float16, so float16 is worked on in float32."""
    return plan_for(kind, x.shape[1], x.device, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)


def _gains(weights: Tensor, kind: str, length: int) -> Tensor:
    """Turn the weights into gains on the spectrum: (B or 1, D, K) -> (B or 1, rows of the spectrum, D)."""
    if kind == "dct":
        return weights.mT.contiguous()
    if kind == "dft":
        return _to_pairs(weights.mT)
    plan = plan_for(kind, length, weights.device, torch.float32, for_taps=True)
    return _analyse(plan.stages, weights.mT, offset=_future(weights, kind))


def _weights_grad(dgains: Tensor, weights: Tensor, kind: str, length: int) -> Tensor:
    if kind == "dct":
        return dgains.to(weights.dtype).mT
    if kind == "dft":
        return (_from_pairs(dgains) if weights.is_complex() else dgains[:, ::2]).to(weights.dtype).mT
    plan = plan_for(kind, length, weights.device, torch.float32, for_taps=True)
    dtaps = weights.new_empty(weights.mT.shape)
    _synthesise(plan.stages, dgains, dtaps, offset=_future(weights, kind))
    return dtaps.mT


def _future(taps: Tensor, kind: str) -> int:
    return taps.shape[-1] // 2 if kind == "bidirectional" else 0


def _to_pairs(z: Tensor) -> Tensor:
    """Interleave real and imaginary parts: (B, bins, D), complex or real -> (B, 2 bins, D)."""
    parts = torch.view_as_real(z.resolve_conj()).mT if z.is_complex() else F.pad(z[:, :, None], (0, 0, 0, 1))
    return parts.flatten(1, 2).contiguous()


def _from_pairs(pairs: Tensor) -> Tensor:
    return torch.complex(upcast(pairs[:, ::2]), upcast(pairs[:, 1::2]))


def _one_sided(pairs: Tensor, length: int) -> Tensor:
    """Return the factors that scale a plan's bins to those of `rfft`.

    Most of a plan's bins stand for their mirror images too.
    """
    bins = torch.arange(pairs.shape[1], device=pairs.device)[:, None] // 2
    return torch.where(2 * bins % length == 0, 1, math.sqrt(0.5))


def _transposed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.mT


def _analyse(stages: Sequence[Stage], x: Tensor, **first: Any) -> Tensor:
    """Apply the stages in turn. The options in `first` go to the stage that reads the signal."""
    for stage in stages:
        x = _stage(stage, x, _empty(stage, x, stage.length), adjoint=False, **first)
        first = {}
    return x


def _synthesise(stages: Sequence[Stage], x: Tensor, y: Tensor, **last: Any) -> None:
    """Apply the stages' adjoints in reverse order, into `y`. The options in `last` go to the stage that writes `y`."""
    for earlier, stage in zip(reversed(stages[:-1]), reversed(stages[1:]), strict=True):
        x = _stage(stage, x, _empty(stage, x, earlier.length), adjoint=True)
    _stage(stages[0], x, y, adjoint=True, **last)


def _empty(stage: Stage, x: Tensor, length: int) -> Tensor:
    assert stage.matrices is not None
    return x.new_empty(len(x), length, x.shape[2], dtype=stage.matrices.dtype)


def _stage(
    stage: Stage,
    x: Tensor,
    y: Tensor,
    *,
    adjoint: bool,
    offset: int = 0,
    gate_in: Tensor | None = None,
    partner: Tensor | None = None,
    product: Tensor | None = None,
    gate_out: Tensor | None = None,
    twin: Tensor | None = None,
    gate_twin: Tensor | None = None,
) -> Tensor:
    """Launch one stage or its adjoint from `x` into `y`, and return `y`.

    `offset` is the row of time 0 in the signal.
    """
    assert stage.matrices is not None
    (batch, _, width), groups, is_half = x.shape, len(stage.sources), stage.matrices.dtype == torch.bfloat16
    if adjoint:
        source, target = _side(stage.targets, x), _side(stage.sources, y, offset)
    else:
        source, target = _side(stage.sources, x, offset), _side(stage.targets, y)
    block_in, block_out = min(source.size, BLOCK if is_half else BLOCK // 2), min(target.size, BLOCK)
    channels = _channels(width, 128 if is_half and block_out < BLOCK else 64)
    programs = batch * groups * cdiv(width, channels) * (target.size // block_out)
    kernels.stage[(programs,)](
        *(rows(x), rows(gate_in), partner, product),
        *(y, rows(gate_out), twin, rows(gate_twin)),
        *(stage.matrices, stage.errors, source, target, width, groups, groups // len(stage.matrices)),
        ADJOINT=adjoint,
        BLOCK_IN=block_in,
        BLOCK_OUT=block_out,
        CHANNELS=channels,
        num_warps=4,
        num_stages=2,
    )
    return y


def _inner(plan: Plan, x: Tensor, gains: Tensor, saved: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the filtered `x`, and None.

    With the forward pass's `x` as `saved`, return the gradients of that input and of the gains instead.
    """
    (batch, _, width), stage, is_half = x.shape, plan.inner, x.dtype == torch.bfloat16
    (groups, size), is_shared = stage.sources.shape, len(gains) < batch
    half_channels = 32 if is_shared and saved is not None else 64  # the sums of the gains' gradient would spill
    channels = _channels(width, half_channels if is_half else 16)
    tiles = groups * cdiv(width, channels)
    samples = min(max(batch * tiles // MIN_PROGRAMS, MIN_SHARING if is_shared else 1), MAX_SAMPLES)
    runs, y, dgains = cdiv(batch, samples), torch.empty_like(x), None
    if saved is not None:
        dgains = gains.new_empty(runs, *gains.shape[1:], dtype=torch.float32) if is_shared else torch.empty_like(gains)
    kernels.inner[(runs * tiles,)](
        *(x, saved, gains, y, dgains, stage.matrices, stage.errors),
        *(_side(stage.sources, x), _side(stage.targets, gains), plan.gain, width, groups, batch, samples),
        SHARED=is_shared,
        COMPLEX=plan.is_complex,
        SIZE=size,
        CHANNELS=channels,
        STAGES=2 if is_half and (is_shared or not plan.is_complex) else 1,  # else prefetching would spill
        num_warps=4,
    )
    return y, dgains.sum(0, keepdim=True) if dgains is not None and len(dgains) > len(gains) else dgains


def _side(places: Tensor, tensor: Tensor, offset: int = 0) -> Side:
    return Side(places, places.shape[1], tensor.shape[1], offset)


def _channels(width: int, most: int) -> int:
    return min(max(next_power_of_2(width), 16), most)
