"""Both passes of a norm on the CPU kernel."""

from typing import Any

from torch import Tensor

from zoo.ops.cpu.launching import empty, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv
from zoo.ops.norm import cpu_kernels as kernels
from zoo.ops.precision import common_dtype

RUN = 16 * kernels.BLOCK


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, *, save: bool, **options: Any
) -> tuple[Outputs, Inputs]:
    dtype = common_dtype(x, gate)
    y = empty(x.shape, dtype)
    _launch(x, weight, bias, gate, None, y, None, **options)
    return (y.to(dtype),), ()


def backward(
    grads: Outputs, saved: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, **options: Any
) -> Inputs:
    dx, dgate = empty(x.shape, x.dtype), None if gate is None else empty(x.shape, gate.dtype)
    dweight, dbias = _launch(x, weight, bias, gate, grads[0], dx, dgate, **options).sum(0)
    return dx, dweight, None if bias is None else dbias, dgate


NORM = Passes(forward, backward)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, *signals: Tensor | None, is_centred: bool, eps: float
) -> Tensor:
    """Launch on `x` and the gate, `dy`, `y` and `dgate`, and return the sums of the jobs."""
    x, *others = (None if tensor is None else _by_head(tensor) for tensor in (x, *signals))
    batch, heads, length, width = x.shape
    jobs = batch * heads * cdiv(length, RUN)
    sums = empty((jobs, 2, width))
    arguments = kernels.Norm(x, weight, bias, *others, sums, heads, length, width, RUN, is_centred, eps)
    kernels.norm(arguments, jobs=jobs, scratch=kernels.scratch_size(vectors(width)), work=x.numel())
    return sums


def _by_head(x: Tensor) -> Any:
    """View (B, L, H, P) as (B, H, L, P). In any other shape, all rows are the positions of one head."""
    return x.transpose(1, 2) if x.ndim == 4 else x.reshape(1, 1, -1, x.shape[-1])
