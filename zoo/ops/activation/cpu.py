"""Run the forward and backward passes of an activation on the CPU kernel."""

from torch import Tensor

from zoo.ops.activation import cpu_kernels as kernels
from zoo.ops.cpu.launching import empty, vectors
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv

FUNCTIONS = {"sin": kernels.SIN, "gelu": kernels.GELU, "logsigmoid": kernels.LOGSIGMOID, "softplus": kernels.SOFTPLUS}
JOB_NUMBERS = 2**14


def forward(x: Tensor, scale: Tensor | None, *, function: str, save: bool) -> tuple[Outputs, Inputs]:
    return (_launch(x, scale, None, function)[0].to(x.dtype),), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, scale: Tensor | None, *, function: str) -> Inputs:
    dx, dscale = _launch(x, scale, grads[0].reshape(-1, x.shape[-1]), function)
    return dx, None if dscale is None else dscale.sum(0)


ACTIVATION = Passes(forward, backward)


def _launch(x: Tensor, scale: Tensor | None, dy: Tensor | None, function: str) -> tuple[Tensor, Tensor | None]:
    rows, y = x.reshape(-1, x.shape[-1]), empty(x.shape, x.dtype)
    run = cdiv(JOB_NUMBERS, x.shape[-1])
    jobs = cdiv(len(rows), run)
    dscale = None if scale is None or dy is None else empty((jobs, len(scale)))
    tensors = {"x": rows, "scale": scale, "dy": dy, "y": y.view(rows.shape), "dscale": dscale}
    kernels.activate(
        **tensors, function=FUNCTIONS[function], run=run, jobs=jobs, scratch=vectors(x.shape[-1]), work=x.numel()
    )
    return y, dscale
