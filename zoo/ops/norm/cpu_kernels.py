"""Normalise the last axis of (B, H, L, P), with a weight, a bias and a gate. A job is `run` positions of one head."""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import Input, Kernel, Output
from zoo.ops.cpu.maths import silu, silu_slope
from zoo.ops.cpu.scratch import Memory, clear, load
from zoo.ops.cpu.tensors import matrix, read, write
from zoo.ops.cpu.vectors import LANES, Tile, sum_rows
from zoo.ops.norm.cpu_rows import ROWS, normalise, normalise_backward

BLOCK = 2 * ROWS  # positions in scratch


class Norm(NamedTuple):
    """The kernel takes these arguments, and computes `y = (norm(x) * weight + bias) * SiLU(gate)`.

    Given `dy`, it computes the gradients instead. Each job writes its part of those of the weight and the bias.
    """

    x: Input
    weight: Input
    bias: Input
    gate: Input
    dy: Input
    y: Output  # given `dy`, the gradient of `x`
    dgate: Output
    sums: Output  # (jobs, 2, P), for the weight and the bias
    heads: int
    length: int
    width: int
    run: int
    is_centred: bool
    eps: float


def scratch_size(vectors: int) -> int:
    return (3 * BLOCK + 2) * vectors


@Kernel
def norm(job: int, scratch: Memory, n: Norm) -> None:
    runs, vectors = -(-n.length // n.run), -(-n.width // LANES)
    sample, head, start = job // n.heads // runs, job % n.heads, job // n.heads % runs * n.run
    x, gate, dy = matrix(n.x, sample, head), matrix(n.gate, sample, head), matrix(n.dy, sample, head)
    y, dgate, weight, bias = (
        matrix(n.y, sample, head),
        matrix(n.dgate, sample, head),
        matrix(n.weight, 0, 0),
        matrix(n.bias, 0, 0),
    )
    h, gates, grads, sums = (
        scratch,
        scratch + BLOCK * vectors,
        scratch + 2 * BLOCK * vectors,
        scratch + 3 * BLOCK * vectors,
    )
    clear(sums, 2 * vectors)
    for block in range(-(-min(n.run, n.length - start) // BLOCK)):
        first = start + block * BLOCK
        for vector in range(vectors):
            read(x, first, BLOCK, vector * LANES, h + vector * BLOCK)
            read(gate, first, BLOCK if gate.rows else 0, vector * LANES, gates + vector * BLOCK)
            read(dy, first, BLOCK if dy.rows else 0, vector * LANES, grads + vector * BLOCK)
        for row in range(0, BLOCK, ROWS):
            factor = normalise(h + row, BLOCK, n.width, n.is_centred, n.eps)
            for vector in range(vectors):
                at, gain = vector * BLOCK + row, weight[0, vector * LANES]
                result = load(h, at, ROWS) * gain
                if bias.rows:
                    result += bias[0, vector * LANES]
                if dy.rows:
                    _backward(result, gain, gate.rows > 0, h + at, gates + at, grads + at, sums + 2 * vector)
                else:
                    grads[at] = result * silu(load(gates, at, ROWS)) if gate.rows else result
            if dy.rows:
                normalise_backward(grads + row, h + row, BLOCK, n.width, n.is_centred, factor)
        for vector in range(vectors):
            write(y, first, BLOCK, vector * LANES, grads + vector * BLOCK)
            write(dgate, first, BLOCK if dgate.rows else 0, vector * LANES, gates + vector * BLOCK)
    for vector in range(vectors):
        write(matrix(n.sums, job, 0), 0, 2, vector * LANES, sums + 2 * vector)


@helper
def _backward(
    result: Tile, gain: Tile, is_gated: bool, normed: Memory, gate: Memory, grad: Memory, sums: Memory
) -> None:
    """Go back through the gate and the weight. `gate` becomes its own gradient, and `grad` that of `normed`."""
    dy = load(grad, 0, ROWS)
    if is_gated:
        z = load(gate, 0, ROWS)
        gate[0] = dy * result * silu_slope(z)
        dy *= silu(z)
    sums[0] += sum_rows(dy * load(normed, 0, ROWS))
    sums[1] += sum_rows(dy)
    grad[0] = dy * gain
