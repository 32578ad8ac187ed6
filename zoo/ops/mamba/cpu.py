"""Run the forward and backward passes of Mamba's scan on the CPU kernel.

The arguments are those of `reference.fused`.
"""

from typing import Any

from torch import Tensor

from zoo.ops.cpu.launching import empty, parts, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv
from zoo.ops.mamba import cpu_kernels as kernels

MAX_GROUP_SIZE = 16


def forward(u: Tensor, delta: Tensor, A: Tensor, *inputs: Any, save: bool, **options: bool) -> tuple[Outputs, Inputs]:
    (batch, length, width), (*features, state) = u.shape, inputs
    y, final = empty(u.shape, u.dtype), empty((batch, *A.shape))
    starts = empty((batch, cdiv(length, kernels.CHUNK), A.shape[1], width)) if save else None
    tensors = {"initial": None if state is None else state.mT, "final": final.mT, "starts": starts, "y": y}
    _launch(tensors, u, delta, A, *features, **options)
    return (y.to(u.dtype), final), (starts,)


def backward(grads: Outputs, saved: Inputs, u: Tensor, *inputs: Any, **options: bool) -> Inputs:
    (batch, length, width), (delta, A, B, C, D, z, state) = u.shape, inputs
    du, ddelta, dz = (None if tensor is None else empty(u.shape, tensor.dtype) for tensor in (u, delta, z))
    dB, dC = (empty((batch, cdiv(vectors(width), _group_size(u)), length, A.shape[1])) for _ in range(2))
    dstate, sums = empty((batch, *A.shape)), empty((batch, A.shape[1] + 1, width))
    tensors = {"dy": grads[0], "initial": grads[1].mT, "final": dstate.mT, "starts": saved[0], "y": dz}
    _launch(
        tensors | {"du": du, "ddelta": ddelta, "dB": dB, "dC": dC, "sums": sums}, u, delta, A, B, C, D, z, **options
    )
    totals = sums.sum(0)
    dD, dinitial = None if D is None else totals[-1], None if state is None else dstate
    return du, ddelta, totals[:-1].T, _sum_groups(dB), _sum_groups(dC), dD, dz, dinitial


SCAN = Passes(forward, backward, saves=True)


def _group_size(u: Tensor) -> int:
    """Count the vectors of channels in a job. Each job has its own part of the gradients of `B` and `C`."""
    tiles = vectors(u.shape[2])
    return cdiv(tiles, max(cdiv(parts(), len(u)), cdiv(tiles, MAX_GROUP_SIZE)))


def _sum_groups(grad: Tensor) -> Tensor:
    return grad[:, 0] if grad.shape[1] == 1 else grad.sum(1)


def _launch(tensors: dict[str, Any], u: Tensor, delta: Tensor, A: Tensor, *features: Any, **options: bool) -> None:
    (batch, length, width), state_size, group_size = u.shape, A.shape[1], _group_size(u)
    inputs = {"u": u, "delta": delta, "A": A.T, **dict(zip(("B", "C", "D", "z"), features, strict=True))}
    sizes = {"length": length, "width": width, "state_size": state_size, "group_size": group_size}
    jobs, scratch = batch * cdiv(vectors(width), group_size), kernels.scratch_size(state_size, group_size)
    kernels.scan(**inputs, **tensors, **sizes, **options, jobs=jobs, scratch=scratch, work=u.numel() * state_size)
