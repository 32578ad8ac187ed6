"""Apply an elementwise activation, optionally after scaling each channel."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.choice import is_traced, run
from zoo.ops.dispatch.op import Case, Op

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sin": torch.sin,
    "gelu": F.gelu,
    "logsigmoid": F.logsigmoid,
    "softplus": F.softplus,
}
# On a CPU, torch is faster for inputs below these sizes. Its logarithms are slow, so their limits are lower.
MIN_NUMBERS = {"sin": 2**16, "gelu": 2**16, "logsigmoid": 2**12, "softplus": 2**12}


def activate(x: Tensor, function: str, backend: str = "auto") -> Tensor:
    """Apply `gelu`, `logsigmoid` or `softplus`."""
    return _run(ACTIVATION, x, None, function, backend)


def sine(x: Tensor, frequency: Tensor, backend: str = "auto") -> Tensor:
    """Return `sin(frequency * x)`, where `x` is (L, D) and `frequency` is (D,)."""
    return _run(SINE, x, frequency, "sin", backend)


def _run(op: Op, x: Tensor, scale: Tensor | None, function: str, backend: str) -> Tensor:
    is_small = (
        type(x) is Tensor and x.is_cpu and not torch.compiler.is_compiling() and x.numel() < MIN_NUMBERS[function]
    )
    if is_small or is_traced(x):
        return _by_torch(x, scale, function=function)
    return run(op, backend, x=x, scale=scale, function=function)[0]


def _by_torch(x: Tensor, scale: Tensor | None, *, function: str) -> Tensor:
    return FUNCTIONS[function](x if scale is None else scale.to(x.dtype) * x)


ACTIVATION = Op(
    "activation",
    inputs=("x", "scale"),
    reference=_by_torch,
    backends=(numba_backend(late("zoo.ops.activation.cpu:ACTIVATION")), torch_backend(_by_torch)),
    empty_outputs=lambda call: (call["x"].new_empty(call["x"].shape),),
)
SINE = replace(
    ACTIVATION,
    name="sine",
    backends=(triton_backend(late("zoo.ops.activation.kernels:SINE")), *ACTIVATION.backends),
    case=lambda call: Case("plain", call["x"].shape[1], len(call["x"])),
    per_sample=("x",),
)
