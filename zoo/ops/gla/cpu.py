"""Run the forward and backward passes of GLA's scan and of the delta rule on the CPU kernels.

Results lie in memory as (B, L, H, ·), like a layer's tensors.
"""

from typing import Any

from torch import Tensor

from zoo.ops.cpu.launching import empty, parts, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.gla import cpu_kernels as kernels
from zoo.ops.launching import cdiv

MAX_GROUP_SIZE = 6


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
    _scan_columns(q=q, k=k, v=v, g=g, beta=beta, initial=state, y=y, final=final, errors=errors, reverse=reverse)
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
    shared: dict[str, Any] = {"q": q, "k": k, "g": g, "beta": beta, "reverse": reverse}
    _scan_columns(**shared, v=dy, initial=dfinal, y=dv, final=dstate, errors=errors, dbeta=dbeta, is_backward=True)

    dq, dk = _empty_signal(v, size), _empty_signal(v, size)
    dg = empty((batch, heads, vectors(size), length)) if g.shape[3] == 1 else _empty_signal(v, size)
    tensors: dict[str, Any] = {"v": v} if beta is None else {"v": errors, "dv": dv}
    tensors |= {
        "dy": dy,
        "initial": None if state is None else state.mT,
        "dfinal": dfinal.mT,
        "dq": dq,
        "dk": dk,
        "dg": dg,
    }
    jobs, scratch = batch * heads * vectors(size), kernels.rows_scratch_size(vectors(width), length)
    kernels.scan_rows(**shared, **tensors, **_sizes(v, q), jobs=jobs, scratch=scratch, work=v.numel() * size)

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


def _sizes(v: Tensor, q: Tensor) -> dict[str, int]:
    return {"heads": v.shape[1], "length": v.shape[2], "state_size": q.shape[3], "width": v.shape[3]}


def _scan_columns(*, q: Tensor, v: Tensor, is_backward: bool = False, **others: Any) -> None:
    heads, size, tiles = v.shape[0] * v.shape[1], q.shape[3], vectors(v.shape[3])
    group_size = min(cdiv(tiles, cdiv(parts(), heads)), MAX_GROUP_SIZE)
    jobs, scratch = heads * cdiv(tiles, group_size), kernels.columns_scratch_size(vectors(size), group_size)
    others |= _sizes(v, q) | {"group_size": group_size, "is_backward": is_backward}
    kernels.scan_columns(q=q, v=v, **others, jobs=jobs, scratch=scratch, work=v.numel() * size)
