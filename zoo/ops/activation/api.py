"""An activation of each number, after a factor for each channel."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend
from zoo.ops.dispatch.choice import is_traced, run
from zoo.ops.dispatch.op import Op

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"sin": torch.sin, "gelu": F.gelu, "logsigmoid": F.logsigmoid}
MIN_NUMBERS = 2**16  # below it, torch's smaller overhead wins


def activate(x: Tensor, function: str, scale: Tensor | None = None, backend: str = "auto") -> Tensor:
    """Return `function(scale * x)`, where `scale` has a number for each entry of the last axis."""
    if is_traced(x) or x.numel() < MIN_NUMBERS:
        return _by_torch(x, scale, function=function)
    return run(ACTIVATION, backend, x=x, scale=scale, function=function)[0]


def _by_torch(x: Tensor, scale: Tensor | None, *, function: str) -> Tensor:
    return FUNCTIONS[function](x if scale is None else scale.to(x.dtype) * x)


ACTIVATION = Op(
    "activation",
    inputs=("x", "scale"),
    reference=_by_torch,
    backends=(numba_backend(late("zoo.ops.activation.cpu:ACTIVATION")), torch_backend(_by_torch)),
    empty_outputs=lambda call: (call["x"].new_empty(call["x"].shape),),
)
