"""Both passes of GLA's scan and of the delta rule on the CPU kernels. Results lie as (B, L, H, ·), like a layer's."""

from typing import Any

from torch import Tensor

from zoo.ops.cpu.launching import empty, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.gla import cpu_kernels as kernels


def forward(
    v: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor | None,
    g: Tensor,
    state: Tensor | None,
    *,
    save: bool,
    reverse: bool,
    **options: Any,
) -> tuple[Outputs, Inputs]:
    (batch, heads, _, width), size = v.shape, q.shape[3]
    y, final, errors = _empty_signal(v, width), empty((batch, heads, size, width)), None
    if save and beta is not None:
        errors = _empty_signal(v, width)
    _scan_columns(q, k, v, g, beta, state, y, final, errors, None, reverse=reverse, is_backward=False)
    return (y, final), (errors,)


def backward(
    grads: Outputs,
    saved: Inputs,
    v: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor | None,
    g: Tensor,
    state: Tensor | None,
    *,
    reverse: bool,
    **options: Any,
) -> Inputs:
    (batch, heads, length, width), size, (dy, dfinal) = v.shape, q.shape[3], grads
    dv, dstate = _empty_signal(v, width), empty((batch, heads, size, width))
    errors, dbeta = (None, None) if beta is None else (saved[0], empty((batch, heads, vectors(width), length)))
    _scan_columns(q, k, dy, g, beta, dfinal, dv, dstate, errors, dbeta, reverse=reverse, is_backward=True)

    dq, dk = _empty_signal(v, size), _empty_signal(v, size)
    dg = empty((batch, heads, vectors(size), length)) if g.shape[3] == 1 else _empty_signal(v, size)
    values, dvalues = (v, None) if beta is None else (errors, dv)
    states = None if state is None else state.mT, dfinal.mT
    arguments = kernels.Rows(
        q, k, values, g, beta, dy, dvalues, *states, dq, dk, dg, heads, length, size, width, reverse
    )
    scratch = kernels.rows_scratch_size(vectors(width), length)
    kernels.scan_rows(arguments, jobs=batch * heads * vectors(size), scratch=scratch, work=v.numel() * size)

    def total(sums: Tensor) -> Tensor:
        return (sums.flip(3) if reverse else sums).sum(2)[..., None]

    results = dv, dq, dk, dbeta if dbeta is None else total(dbeta), total(dg) if g.shape[3] == 1 else dg, dstate
    pairs = zip(results, (v, q, k, beta, g, state), strict=True)
    return [None if grad is None or tensor is None else grad.sum_to_size(tensor.shape) for grad, tensor in pairs]


def _gla_forward(v: Tensor, q: Tensor, k: Tensor, *others: Any, **options: Any) -> tuple[Outputs, Inputs]:
    return forward(v, q, k, None, *others, **options)


def _gla_backward(
    grads: Outputs, saved: Inputs, v: Tensor, q: Tensor, k: Tensor, *others: Any, **options: Any
) -> Inputs:
    dv, dq, dk, _, dg, dstate = backward(grads, saved, v, q, k, None, *others, **options)
    return dv, dq, dk, dg, dstate


GLA = Passes(_gla_forward, _gla_backward)
DELTA_RULE = Passes(forward, backward, saves=True)


def _empty_signal(v: Tensor, width: int) -> Tensor:
    batch, heads, length, _ = v.shape
    return empty((batch, length, heads, width)).transpose(1, 2)


def _scan_columns(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None, reverse: bool, is_backward: bool) -> None:
    (batch, heads, length, width), size = v.shape, q.shape[3]
    arguments = kernels.Columns(q, k, v, *others, heads, length, size, width, reverse, is_backward)
    scratch = kernels.columns_scratch_size(vectors(size))
    kernels.scan_columns(arguments, jobs=batch * heads * vectors(width), scratch=scratch, work=v.numel() * size)
