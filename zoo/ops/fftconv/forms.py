"""The filter and the bare transform, as the dispatcher knows them.

A filter takes `u` and the gates, (B, D, L), and weights, (B or 1, D, K), with every tap within reach. `kind` is a mode
or a transform. Contiguous rows go to the row kernels, and transposed views of (B, L, D) to the staged ones.
"""

import torch
from torch import Tensor

from zoo.ops.dispatch.op import Case, Inputs, Op, Outputs, Passes, flags
from zoo.ops.fftconv import reference, tiled, transforms
from zoo.ops.fftconv.rows.plan import LINEAR_MODES, plan_for
from zoo.ops.fftconv.staged.plan import MAX_LENGTH, split_for
from zoo.ops.precision import common_dtype


def _fits_row_kernels(u: Tensor, pre: Tensor | None, post: Tensor | None, kind: str) -> bool:
    is_by_rows = u.stride(-1) == 1 and u.stride(1) != 1
    return is_by_rows and plan_for(kind, u.shape[-1], common_dtype(u, pre, post)) is not None


def _load_filter(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Passes:
    if _fits_row_kernels(u, pre, post, kind):
        from zoo.ops.fftconv.rows.launch import FILTER

        return FILTER
    from zoo.ops.fftconv.staged import launch

    return launch.CIRCULAR_FILTER if kind == "circular" else launch.FILTER


def _filter_case(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Case:
    _, width, length = u.shape
    method = split_for(kind, length).method
    if _fits_row_kernels(u, pre, post, kind):
        method = "rows" if kind in LINEAR_MODES else f"rows-of-{length}"  # they compile for each length
    return Case(" ".join([kind, method, *flags(per_sample=len(weights) > 1, pre=pre, post=post)]), width, length)


def _too_long(u: Tensor, *others: Tensor | None, kind: str) -> str | None:
    return f"it takes lengths up to {MAX_LENGTH:,}, not {u.shape[-1]:,}" if u.shape[-1] > MAX_LENGTH else None


def _with_unit_gain(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str) -> Inputs:
    """The gradient of the weights is a sum over the batch and the length, which must not overflow float16."""
    return u / 8, weights if kind in ("dct", "dft") else weights / weights.shape[-1] ** 0.5, pre, post


def _load_transform(x: Tensor, *, kind: str) -> Passes:
    from zoo.ops.fftconv.staged.launch import TRANSFORM

    return TRANSFORM


def _empty_spectrum(x: Tensor, *, kind: str) -> Outputs:
    if kind == "dct":
        return (torch.empty_like(x),)
    dtype = torch.complex128 if x.dtype == torch.float64 else torch.complex64
    return (x.new_empty(x.shape[0], x.shape[2] // 2 + 1, x.shape[1], dtype=dtype).mT,)


FILTER = Op(
    "filter",
    reference=reference.gated_filter,
    torch=Passes(tiled.forward, tiled.backward),
    load_kernel=_load_filter,
    empty_outputs=lambda u, weights, pre, post, kind: (torch.empty_like(u, dtype=common_dtype(u, pre, post)),),
    case=_filter_case,
    obstacle=_too_long,
    per_sample=(0, 1, 2, 3),
    make_valid=_with_unit_gain,
)
TRANSFORM = Op(
    "transform",
    reference=reference.transform,
    torch=Passes(transforms.forward, transforms.backward),
    load_kernel=_load_transform,
    empty_outputs=_empty_spectrum,
    case=lambda x, kind: Case(f"{kind} {split_for(kind, x.shape[2]).method}", x.shape[1], x.shape[2]),
    obstacle=_too_long,
)
