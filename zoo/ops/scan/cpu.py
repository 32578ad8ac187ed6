"""Run the forward and backward passes of the linear scan on the CPU kernel."""

from typing import Any

from torch import Tensor

from zoo.ops.cpu.launching import empty, parts, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv
from zoo.ops.scan import cpu_kernels as kernels


def forward(x: Tensor, g: Tensor, state: Tensor | None, *, reverse: bool, save: bool) -> tuple[Outputs, Inputs]:
    y, final = empty(x.shape), empty(x.shape[::2])
    _launch(x, g=g, initial=state, y=y, final=final, reverse=reverse)
    return (y, final), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, g: Tensor, state: Tensor | None, *, reverse: bool) -> Inputs:
    dx, dg, dstate = empty(x.shape), empty(x.shape), empty(x.shape[::2])
    _launch(x, g=g, initial=state, dy=grads[0], dfinal=grads[1], y=dx, dg=dg, final=dstate, reverse=reverse)
    return dx, dg, None if state is None else dstate


LINEAR_SCAN = Passes(forward, backward)


def _launch(x: Tensor, **others: Any) -> None:
    tiles = vectors(x.shape[2])
    group_size = cdiv(tiles, cdiv(parts(), len(x)))
    groups = cdiv(tiles, group_size)
    sizes = {"groups": groups, "group_size": group_size}
    kernels.scan(x=x, **others, **sizes, jobs=len(x) * groups, scratch=group_size, work=x.numel())
