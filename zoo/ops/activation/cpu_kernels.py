"""Apply an activation to a matrix on the CPU. Each job takes `run` consecutive rows."""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import Input, Kernel, Output
from zoo.ops.cpu.maths import cos, gelu, gelu_slope, sigmoid, sin, softplus
from zoo.ops.cpu.scratch import Memory, clear
from zoo.ops.cpu.tensors import matrix
from zoo.ops.cpu.vectors import LANES, Tile

SIN, GELU, LOGSIGMOID, SOFTPLUS = range(4)


class Activation(NamedTuple):
    """The kernel takes these arguments, and computes `y = function(scale * x)`.

    Given `dy`, `y` is the gradient of `x`, and each job writes its part of `dscale`.
    """

    x: Input
    scale: Input
    dy: Input
    y: Output
    dscale: Output
    function: int
    run: int


@Kernel
def activate(job: int, sums: Memory, a: Activation) -> None:
    x, scale, dy, y = matrix(a.x, 0, 0), matrix(a.scale, 0, 0), matrix(a.dy, 0, 0), matrix(a.y, 0, 0)
    vectors = -(-x.columns // LANES)
    clear(sums, vectors)
    for row in range(job * a.run, min((job + 1) * a.run, x.rows)):
        for vector in range(vectors):
            column = vector * LANES
            value = x[row, column]
            z = value * scale[0, column] if scale.rows else value
            if not dy.rows:
                y[row, column] = _value(a.function, z)
                continue
            grad = dy[row, column] * _slope(a.function, z)
            if scale.rows:
                sums[vector] += grad * value
                grad *= scale[0, column]
            y[row, column] = grad
    for vector in range(vectors):
        matrix(a.dscale, 0, 0)[job, vector * LANES] = sums[vector]


@helper
def _value(function: int, z: Tile) -> Tile:
    if function == SIN:
        return sin(z)
    if function == GELU:
        return gelu(z)
    return softplus(z) if function == SOFTPLUS else -softplus(-z)


@helper
def _slope(function: int, z: Tile) -> Tile:
    if function == SIN:
        return cos(z)
    if function == GELU:
        return gelu_slope(z)
    return sigmoid(z if function == SOFTPLUS else -z)
