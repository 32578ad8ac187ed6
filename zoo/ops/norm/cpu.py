"""Run the forward and backward passes of a norm on the CPU kernel."""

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
    _launch({"x": x, "gate": gate, "y": y}, weight, bias, **options)
    return (y.to(dtype),), ()


def backward(
    grads: Outputs, saved: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, **options: Any
) -> Inputs:
    dx, dgate = empty(x.shape, x.dtype), None if gate is None else empty(x.shape, gate.dtype)
    signals = {"x": x, "gate": gate, "dy": grads[0], "y": dx, "dgate": dgate}
    dweight, dbias = _launch(signals, weight, bias, **options).sum(0)
    return dx, dweight, None if bias is None else dbias, dgate


NORM = Passes(forward, backward)


def _launch(signals: dict[str, Tensor | None], weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """Launch the kernel, and return the sums of its jobs."""
    by_head = {name: _by_head(tensor) for name, tensor in signals.items() if tensor is not None}
    batch, heads, length, width = by_head["x"].shape
    jobs = batch * heads * cdiv(length, RUN)
    sums, sizes = empty((jobs, 2, width)), {"heads": heads, "length": length, "width": width, "run": RUN}
    scratch, work = kernels.scratch_size(vectors(width)), by_head["x"].numel()
    kernels.norm(
        **by_head, weight=weight, bias=bias, sums=sums, **sizes, **options, jobs=jobs, scratch=scratch, work=work
    )
    return sums


def _by_head(x: Tensor) -> Tensor:
    """View (B, L, H, P) as (B, H, L, P). In any other shape, all rows are the positions of one head."""
    return x.transpose(1, 2) if x.ndim == 4 else x.reshape(1, 1, -1, x.shape[-1])
