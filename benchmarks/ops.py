"""The short convolutions, RoPE and the selective scan: each kernel beside its torch form and the bandwidth floor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import Setup, mover
from zoo.ops.mamba.api import selective_scan
from zoo.ops.rope.api import apply_rope
from zoo.ops.shortconv.api import gated_short_conv, normed_short_conv, short_conv
from zoo.utils.errors import first_line
from zoo.utils.profiling import both_passes, check_close, median_ms

SHAPES = {"cpu": [], "gpu": [(32, 130, 64), (16, 4096, 768)], "dry": [(2, 8, 16)]}  # (B, L, D)
# The signals of width D that both passes must read or write.
SIGNALS = {"gates": 13, "silu": 5, "norm": 5, "rope": 4, "scan": 11}


def rows(setup: Setup) -> Iterator[dict[str, Any]]:
    for shape in SHAPES[setup.name]:
        for name, signals in SIGNALS.items():
            op, leaves = _op(name, shape, setup)
            dy = torch.randn_like(leaves[0][..., : shape[2]])
            steps = {
                backend: partial(both_passes, partial(op, backend=backend), leaves, dy)
                for backend in ("torch", "triton")
            }
            left_out = {}
            try:
                for got, expected in zip(steps["triton"](), steps["torch"](), strict=True):
                    check_close(name, got, expected, 1e-1)  # both round to bfloat16, in different places
            except Exception as error:
                left_out["triton"] = first_line(error)
                del steps["triton"]
            ms = median_ms(steps | {"floor": mover(signals * dy.nbytes, setup.device)}, seconds=setup.seconds)
            yield {"label": name, "shape": list(shape), "ms": ms, "left_out": left_out}


def compiling_jobs(setup: Setup) -> list[Callable[[], object]]:
    return [partial(_call, name, shape, setup) for shape in SHAPES[setup.name] for name in SIGNALS]


def _call(name: str, shape: tuple[int, int, int], setup: Setup) -> None:
    y = _op(name, shape, setup)[0](backend="triton")
    y.backward(torch.ones_like(y))


def _op(name: str, shape: tuple[int, int, int], setup: Setup) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """The op, which takes only a backend, and the tensors that get a gradient."""
    batch, length, width = shape

    def signal(channels: int = width) -> Tensor:
        return torch.randn(batch, length, channels, dtype=setup.dtype, device=setup.device, requires_grad=True)

    def weight(*size: int) -> Tensor:
        return torch.rand(size, device=setup.device, requires_grad=True)

    if name == "gates":
        leaves = [signal(3 * width), weight(3 * width, 1, 3), weight(3 * width)]
        return lambda backend: _Both.apply(
            *gated_short_conv(*leaves, past=2, mask=None, post_gate=0, backend=backend)
        ), leaves
    if name == "silu":
        leaves = [signal(), weight(width, 1, 4), weight(width)]
        return partial(short_conv, *leaves, past=3, mask=None, silu=True), leaves
    if name == "norm":
        leaves = [signal(), weight(width, 1, 3), weight(width), weight(width), weight(width)]
        return partial(normed_short_conv, *leaves[:3], gain=leaves[3], shift=leaves[4], past=1, mask=None), leaves
    if name == "rope":
        x = signal()
        return lambda backend: apply_rope(x.unflatten(2, (-1, min(width, 64))), backend=backend).flatten(2), [x]
    A = (-weight(width, 16)).detach().requires_grad_()
    leaves = [signal(), signal(), A, signal(16), signal(16), weight(width), signal()]
    return lambda backend: selective_scan(*leaves, delta_softplus=True, backend=backend)[0], leaves


class _Both(torch.autograd.Function):
    """The second of two outputs. Both get its gradient, and nothing is copied."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return second.view_as(second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad
