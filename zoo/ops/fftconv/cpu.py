"""Run the forward and backward passes of a filter and of a transform on a CPU.

Tensors come as (B, D, L), and results have the same memory layout.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.cpu.launching import empty, parts, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.fftconv import cpu_kernels as kernels
from zoo.ops.fftconv.circle import around_a_circle
from zoo.ops.fftconv.cpu_gates import BLOCKS
from zoo.ops.fftconv.cpu_plans import convolution_plan, transform_plan
from zoo.ops.fftconv.cpu_transform import transform
from zoo.ops.launching import cdiv
from zoo.ops.precision import common_dtype, upcast
from zoo.utils.errors import InputError

MIN_GROUP_SIZE = 16


def convolution_forward(
    u: Tensor, taps: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str, save: bool
) -> tuple[Outputs, Inputs]:
    dtype = common_dtype(u, pre, post)
    y = _empty_like(u, dtype=dtype)
    _convolve(kind, u, taps, pre, post, y=y)
    return (y.to(dtype),), ()


def convolution_backward(
    grads: Outputs, saved: Inputs, u: Tensor, taps: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str
) -> Inputs:
    du, dpre, dpost = (None if tensor is None else _empty_like(tensor) for tensor in (u, pre, post))
    dtaps = _empty_like(taps, batch=cdiv(len(u), _group_size(u, taps)), dtype=torch.float32)
    _convolve(kind, u, taps, pre, post, dy=grads[0], y=dpost, du=du, dpre=dpre, dtaps=dtaps)
    return du, _sum_like(dtaps, taps), dpre, dpost


def _group_size(u: Tensor, taps: Tensor) -> int:
    """Count the samples of a job. Each job transforms its taps, so only a large batch is cut more than it must be."""
    groups = max(cdiv(parts(), vectors(u.shape[1])), min(parts(), len(u) // MIN_GROUP_SIZE))
    return 1 if len(taps) > 1 else cdiv(len(u), groups)


def _convolve(
    kind: str, u: Tensor, taps: Tensor, pre: Tensor | None, post: Tensor | None, **others: Tensor | None
) -> None:
    (batch, width, length), group_size = u.shape, _group_size(u, taps)
    plan, future = convolution_plan(length), taps.shape[-1] // 2 if kind == "bidirectional" else 0
    signals = _transposed(u=u, taps=taps, pre=pre, post=post, **others)
    sizes = {"batch": batch, "length": length, "width": width, "future": future, "group_size": group_size}
    jobs, scratch = cdiv(batch, group_size) * vectors(width), BLOCKS + (8 if "dy" in others else 4) * plan.size
    kernels.convolve(**signals, plan=plan.address, **sizes, jobs=jobs, scratch=scratch, work=u.numel())


def transform_forward(x: Tensor, spans: Tensor | None = None, *, kind: str, save: bool) -> tuple[Outputs, Inputs]:
    spectrum = _empty_spectrum(x, kind, x.dtype)
    _transform(kind, spans, x, y=spectrum)
    return (spectrum.to(x.dtype) if kind == "dct" else _as_complex(spectrum),), ()


def transform_backward(grads: Outputs, saved: Inputs, x: Tensor, *spans: Tensor, kind: str) -> Inputs:
    dx = _empty_like(x)
    _transform(
        kind, spans[0] if spans else None, grads[0] if kind == "dct" else _as_pairs(grads[0]), y=dx, is_adjoint=True
    )
    return dx, *[None] * len(spans)


def filter_forward(
    u: Tensor,
    gains: Tensor,
    pre: Tensor | None,
    post: Tensor | None,
    spans: Tensor | None = None,
    *,
    kind: str,
    save: bool,
) -> tuple[Outputs, Inputs]:
    dtype, spectrum = common_dtype(u, pre, post), _empty_spectrum(u, kind)
    y, ungated = _empty_like(u, dtype=dtype), _empty_like(u, dtype=torch.float32) if save and post is not None else None
    if kind == "dct":
        _transform("dct", spans, u, gate=pre, y=spectrum)
        _transform("dct", spans, spectrum, gate=gains, y=y, y_gate=post, twin=ungated, is_adjoint=True)
    else:
        _transform("real dft", spans, u, gate=pre, y=spectrum)
        filtered = _as_pairs(_as_complex(spectrum) * upcast(gains))
        _transform("real dft", spans, filtered, y=y, y_gate=post, twin=ungated, is_adjoint=True)
    return (y.to(dtype),), (spectrum, ungated)


def filter_backward(
    grads: Outputs,
    saved: Any,
    u: Tensor,
    gains: Tensor,
    pre: Tensor | None,
    post: Tensor | None,
    *spans: Tensor,
    kind: str,
) -> Inputs:
    (spectrum, ungated), own_spans = saved, spans[0] if spans else None
    du, dpre, dpost = (None if tensor is None else _empty_like(tensor) for tensor in (u, pre, post))
    dspectrum, through_post = _empty_like(spectrum), {"gate": post, "partner": ungated, "product": dpost}
    if kind == "dct":
        dgains = _empty_like(gains, batch=len(u), dtype=torch.float32)
        _transform(
            "dct", own_spans, grads[0], **through_post, y=dspectrum, y_gate=gains, twin=dgains, twin_gate=spectrum
        )
    else:
        kind = "real dft"
        _transform(kind, own_spans, grads[0], **through_post, y=dspectrum)
        dgains = _as_complex(dspectrum) * _as_complex(spectrum).conj()
        dgains = dgains if gains.is_complex() else dgains.real
        dspectrum = _as_pairs(_as_complex(dspectrum) * upcast(gains).conj())
    _transform(kind, own_spans, dspectrum, y=du, y_gate=pre, twin=dpre, twin_gate=u, is_adjoint=True)
    return du, _sum_like(dgains, gains), dpre, dpost, *[None] * len(spans)


def _transform(kind: str, spans: Tensor | None, x: Tensor, *, is_adjoint: bool = False, **others: Any) -> None:
    """Launch `transform`. `others` are its other tensors."""
    (batch, width, rows_in), rows_out = x.shape, others["y"].shape[2]
    length = rows_out if is_adjoint else rows_in
    bounds = [(0, length)] if spans is None else _checked_spans(spans, batch, length)
    plans = [transform_plan(kind, end - start) for start, end in bounds]
    samples = [(plan.address, start) for plan, (start, _) in zip(plans, bounds, strict=True)]
    arguments = _transposed(x=x, **others) | {"samples": torch.tensor(samples, device="cpu")}
    arguments |= {"rows_in": rows_in, "rows_out": rows_out, "width": width, "is_padded": spans is not None}
    jobs, scratch = batch * cdiv(vectors(width), 2), BLOCKS + 2 * max(plan.size for plan in plans)
    transform(**arguments, is_adjoint=is_adjoint, jobs=jobs, scratch=scratch, work=x.numel())


def _checked_spans(spans: Tensor, batch: int, length: int) -> list[tuple[int, int]]:
    """Return the spans as integers. An empty sample is all zeros, so it counts as its first position."""
    bounds = spans.tolist()
    if spans.shape != (batch, 2) or not all(0 <= start <= end <= length for start, end in bounds):
        raise InputError(f"spans must be ({batch}, 2), with a start and an end from 0 to {length} for each sample.")
    return [(start, end) if start < end else (0, 1) for start, end in bounds]


CONVOLUTION = Passes(convolution_forward, convolution_backward)
CIRCULAR_CONVOLUTION = around_a_circle(CONVOLUTION)
FILTER = Passes(filter_forward, filter_backward, saves=True)
TRANSFORM = Passes(transform_forward, transform_backward)


def _empty_like(x: Tensor, *, batch: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a (B, D, L) that has the same contiguous axis as `x`."""
    (count, width, length), dtype = x.shape, dtype or x.dtype
    if x.stride(1) == 1:
        return empty((batch or count, length, width), dtype).mT
    return empty((batch or count, width, length), dtype)


def _empty_spectrum(x: Tensor, kind: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate the bins of a dct, or the real and imaginary parts of a dft in turn."""
    return _empty_like(x, dtype=dtype) if kind == "dct" else empty((*x.shape[:2], 2 * (x.shape[2] // 2 + 1)))


def _as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))


def _as_pairs(spectrum: Tensor) -> Tensor:
    return torch.view_as_real(spectrum.resolve_conj()).flatten(-2)


def _sum_like(grad: Tensor, weights: Tensor) -> Tensor:
    """Sum over the batch where the weights are shared, and keep the layout."""
    if len(grad) == len(weights):
        return grad
    return grad.sum(0, keepdim=True) if grad.is_contiguous() else grad.mT.sum(0, keepdim=True).mT


def _transposed(**tensors: Tensor | None) -> dict[str, Any]:
    return {name: tensor.mT for name, tensor in tensors.items() if tensor is not None}
