"""Apply RoPE on a GPU in one launch. The backward pass is the opposite rotation."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv, next_power_of_2

PAIRS = 1024  # in a tile: 8 for each thread


@triton.jit
def turn(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    HALF: tl.constexpr,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Rotate a tile of rows of `x` into `y`. A row is one head at one position, and there are `count` rows in all."""
    row, p = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    inside, t = (row < count) & (p < HALF), row // heads % length
    x += row // heads // length * strides[0] + t * strides[1] + row % heads * strides[2] + p
    first, second = tl.load(x, inside).to(tl.float32), tl.load(x + HALF, inside).to(tl.float32)
    c, s = tl.load(cos + t * HALF + p, inside), SIGN * tl.load(sin + t * HALF + p, inside)
    tl.store(y + row * (2 * HALF) + p, first * c - second * s, inside)
    tl.store(y + row * (2 * HALF) + HALF + p, second * c + first * s, inside)


def forward(x: Tensor, cos: Tensor, sin: Tensor, *, save: bool) -> tuple[Outputs, Inputs]:
    return (_launch(x, cos, sin, 1),), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, cos: Tensor, sin: Tensor) -> Inputs:
    return _launch(grads[0], cos, sin, -1), None, None


def _launch(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    x, y = x if x.stride(-1) == 1 else x.contiguous(), x.new_empty(x.shape)
    (batch, length, heads, _), half = x.shape, cos.shape[1]
    count, cols = batch * length * heads, next_power_of_2(half)
    rows = max(PAIRS // cols, 1)
    turn[(cdiv(count, rows),)](x, cos, sin, y, x.stride()[:3], count, length, heads, half, sign, rows, cols)
    return y


ROPE = Passes(forward, backward)
