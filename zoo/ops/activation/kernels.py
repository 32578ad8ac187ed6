"""Compute `sin(scale * x)` on a GPU, in one launch for each of the forward and backward passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv

ROWS, COLS = 32, 32  # of a tile: 8 numbers for each thread


@triton.jit
def sine(
    x: tl.tensor,
    scale: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    dscale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Write `y = sin(scale * x)` for one tile.

    Given `dy`, `y` is the gradient of `x` instead, and each tile writes its part of `dscale`.
    """
    tile, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLS + tl.arange(0, COLS)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = row * width + column[None, :], (row < rows) & (column[None, :] < width)
    value = tl.load(x + at, inside, other=0).to(tl.float32)
    factor = tl.load(scale + column, column < width, other=0).to(tl.float32)[None, :]
    if dy is None:
        tl.store(y + at, tl.sin(factor * value), inside)
    else:
        grad = tl.load(dy + at, inside, other=0).to(tl.float32) * tl.cos(factor * value)
        tl.store(y + at, grad * factor, inside)
        tl.store(dscale + tile * width + column, tl.sum(grad * value, 0), column < width)


def forward(x: Tensor, scale: Tensor, *, function: str, save: bool) -> tuple[Outputs, Inputs]:
    return (_launch(x, scale, None, None),), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, scale: Tensor, *, function: str) -> Inputs:
    dscale = x.new_empty(cdiv(x.numel() // len(scale), ROWS), len(scale), dtype=torch.float32)
    return _launch(x, scale, grads[0].contiguous(), dscale), dscale.sum(0).to(scale.dtype)


def _launch(x: Tensor, scale: Tensor, dy: Tensor | None, dscale: Tensor | None) -> Tensor:
    y, rows, width = x.new_empty(x.shape), x.numel() // len(scale), len(scale)
    sine[cdiv(rows, ROWS), cdiv(width, COLS)](
        x.contiguous(), scale.contiguous(), dy, y, dscale, rows, width, ROWS, COLS
    )
    return y


SINE = Passes(forward, backward)
