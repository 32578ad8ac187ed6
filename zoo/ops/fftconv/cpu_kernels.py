"""Compute gated long convolutions on a CPU, 16 channels at a time. Signals are (B, L, D), in either layout.

A linear convolution twists point n by `exp(iπn / 2N)`. Then `x^N = i`, so what wraps around lands in the imaginary part
and is dropped, one complex FFT of size N ≥ L is enough, and the taps of the future go into the imaginary part.
"""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Kernel, Output
from zoo.ops.cpu.scratch import Memory, broadcast, clear, integers_at, memory_at
from zoo.ops.cpu.tensors import Matrix, first_rows, matrix, read, write
from zoo.ops.cpu.vectors import LANES, zeros
from zoo.ops.fftconv.cpu_fft import LEAF, SIZE, fft, fft_leaf, times
from zoo.ops.fftconv.cpu_gates import BLOCK, BLOCKS, read_gated, write_gated


class Convolution(NamedTuple):
    """The kernel takes these arguments, and computes `y = post * conv(pre * u, taps)`.

    Given `dy`, it computes the gradients instead, with that of `taps` for each group.
    Row `future` of the taps is lag 0. The samples of a group share their taps, and are one job for 16 channels.
    """

    u: AnyInput
    taps: AnyInput
    pre: AnyInput
    post: AnyInput
    dy: AnyInput
    y: Output  # given `dy`, the gradient of `post`
    du: Output
    dpre: Output
    dtaps: Output
    plan: int
    batch: int
    length: int
    width: int
    future: int
    group_size: int


@Kernel
def convolve(job: int, scratch: Memory, c: Convolution) -> None:
    tiles, plan, twist = -(-c.width // LANES), integers_at(integers_at(c.plan)[0]), memory_at(integers_at(c.plan)[1])
    group, column, size, leaf = job // tiles, job % tiles * LANES, plan[SIZE], plan[LEAF]
    gains, x, g, sums = (
        scratch + BLOCKS,
        scratch + (BLOCKS + 2 * size),
        scratch + (BLOCKS + 4 * size),
        scratch + (BLOCKS + 6 * size),
    )
    is_backward = matrix(c.dy, 0, 0).rows > 0
    _twist_taps(matrix(c.taps, group, 0), c.future, column, gains, size, twist, scratch)
    fft(gains, plan, False)
    if is_backward:
        clear(sums, 2 * size)

    for sample in range(group * c.group_size, min((group + 1) * c.group_size, c.batch)):
        u, pre, post = matrix(c.u, sample, 0), matrix(c.pre, sample, 0), matrix(c.post, sample, 0)
        y, dy, du, dpre = (
            matrix(c.y, sample, 0),
            matrix(c.dy, sample, 0),
            matrix(c.du, sample, 0),
            matrix(c.dpre, sample, 0),
        )
        _twist(u, pre, c.length, column, x, size, twist, scratch)
        if is_backward:
            _twist(dy, post, c.length, column, g, size, twist, scratch)
        for number in range(size // leaf):
            first = number * leaf
            fft_leaf(x, plan, first, False)
            if is_backward:
                fft_leaf(g, plan, first, False)
                _correlate(x + 2 * first, g + 2 * first, gains + 2 * first, sums + 2 * first, leaf)
                fft_leaf(g, plan, first, True)
            if y.rows:
                for k in range(2 * first, 2 * (first + leaf), 2):
                    x[k], x[k + 1] = (
                        x[k] * gains[k] - x[k + 1] * gains[k + 1],
                        x[k] * gains[k + 1] + x[k + 1] * gains[k],
                    )
                fft_leaf(x, plan, first, True)
        for first in range(0, c.length, BLOCK):
            count = min(BLOCK, c.length - first)
            if y.rows:
                _untwist(x, first, count, twist, scratch)
                write_gated(y, dy if is_backward else post, first, count, column, scratch, scratch + BLOCK)
            if is_backward:
                _untwist(g, first, count, twist, scratch)
                write_gated(du, pre, first, count, column, scratch, scratch + BLOCK)
                write_gated(dpre, u, first, count, column, scratch, scratch + BLOCK)

    if is_backward:
        fft(sums, plan, True)
        _untwist_taps(matrix(c.dtaps, group, 0), c.future, column, sums, size, twist, scratch)


@helper
def _correlate(x: Memory, g: Memory, gains: Memory, sums: Memory, count: int) -> None:
    """Add `g · conj(x)` to the sums, and multiply `g` by the conjugate gains."""
    for k in range(0, 2 * count, 2):
        re, im = g[k], g[k + 1]
        sums[k], sums[k + 1] = sums[k] + re * x[k] + im * x[k + 1], sums[k + 1] + im * x[k] - re * x[k + 1]
        g[k], g[k + 1] = re * gains[k] + im * gains[k + 1], im * gains[k] - re * gains[k + 1]


@helper
def _twist(
    u: Matrix, gate: Matrix, length: int, column: int, x: Memory, size: int, twist: Memory, block: Memory
) -> None:
    for first in range(0, length, BLOCK):
        count = min(BLOCK, length - first)
        read_gated(u, gate, first, count, column, block, block + BLOCK)
        for row in range(count):
            n = first + row
            x[2 * n], x[2 * n + 1] = block[row] * broadcast(twist, 2 * n), block[row] * broadcast(twist, 2 * n + 1)
    clear(x + 2 * length, 2 * (size - length))


@helper
def _untwist(x: Memory, first: int, count: int, twist: Memory, block: Memory) -> None:
    for n in range(first, first + count):
        block[n - first] = x[2 * n] * broadcast(twist, 2 * n) + x[2 * n + 1] * broadcast(twist, 2 * n + 1)


@helper
def _twist_taps(taps: Matrix, future: int, column: int, x: Memory, size: int, twist: Memory, block: Memory) -> None:
    """Put lag n at point n, and lag n − N there too, over i. The taps carry the inverse FFT's 1 / N."""
    for first in range(0, size, BLOCK):
        count = min(BLOCK, size - first)
        read(taps, future + first, count, column, block)
        read(taps, future + first - size, count if future else 0, column, block + BLOCK)
        for row in range(count):
            n, later = first + row, block[BLOCK + row] * (-1 / size) if future else zeros(1)
            x[2 * n], x[2 * n + 1] = times(block[row] * (1 / size), later, twist, n)


@helper
def _untwist_taps(dtaps: Matrix, future: int, column: int, x: Memory, size: int, twist: Memory, block: Memory) -> None:
    for first in range(0, size, BLOCK):
        count = min(BLOCK, size - first)
        rounded = -(-count // LANES) * LANES  # as far as `write` may go. Past the last point, it must not reach lag 0
        for row in range(count):
            im, re = times(x[2 * (first + row) + 1], x[2 * (first + row)], twist, first + row)
            block[row], block[BLOCK + row] = re * (1 / size), im * (-1 / size)
        write(dtaps, future + first, rounded, column, block)
        write(first_rows(dtaps, future), future + first - size, rounded if future else 0, column, block + BLOCK)
