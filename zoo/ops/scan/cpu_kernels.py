"""Run the linear scan on a CPU. A job is a group of channels of one sample, whose states lie in the scratch."""

from typing import NamedTuple

from zoo.ops.cpu.launching import Input, Kernel, Output
from zoo.ops.cpu.maths import exp
from zoo.ops.cpu.scratch import Memory
from zoo.ops.cpu.tensors import flipped, matrix
from zoo.ops.cpu.vectors import LANES


class Scan(NamedTuple):
    """The kernel takes these arguments. Signals are (B, L, E), and states (B, E).

    Given `dy`, `y` and `final` are the gradients of `x` and `initial`.
    """

    x: Input
    g: Input
    initial: Input
    dy: Input
    dfinal: Input
    y: Output
    dg: Output
    final: Output
    groups: int
    group_size: int  # in vectors
    reverse: bool


@Kernel
def scan(job: int, h: Memory, s: Scan) -> None:
    sample, left = job // s.groups, job % s.groups * s.group_size * LANES
    x, g = flipped(matrix(s.x, sample, 0), s.reverse), flipped(matrix(s.g, sample, 0), s.reverse)
    y, dg = flipped(matrix(s.y, sample, 0), s.reverse), flipped(matrix(s.dg, sample, 0), s.reverse)
    dy = flipped(matrix(s.dy, sample, 0), s.reverse)
    for tile in range(s.group_size):
        h[tile] = matrix(s.initial, 0, 0)[sample, left + tile * LANES]
    for t in range(x.rows):
        for tile in range(s.group_size):
            column = left + tile * LANES
            decayed = exp(g[t, column]) * h[tile]
            h[tile] = decayed + x[t, column]
            if dy.rows:
                dg[t, column] = decayed
            else:
                y[t, column] = h[tile]
    for tile in range(s.group_size if dy.rows else 0):
        h[tile] = matrix(s.dfinal, 0, 0)[sample, left + tile * LANES]
    for t in range(dy.rows - 1, -1, -1):
        for tile in range(s.group_size):
            column = left + tile * LANES
            grad = h[tile] + dy[t, column]
            y[t, column], dg[t, column] = grad, grad * dg[t, column]
            h[tile] = grad * exp(g[t, column])
    for tile in range(s.group_size):
        matrix(s.final, 0, 0)[sample, left + tile * LANES] = h[tile]
