"""Gated long convolutions and real transforms, on 16 channels at a time. Signals are (B, L, D), in either layout.

A linear convolution twists point n by `exp(iπn / 2N)`. Then `x^N = i`, so what wraps around lands in the imaginary part
and is dropped, one complex FFT of size N ≥ L is enough, and the taps of the future go into the imaginary part.
"""

from typing import Any, NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Kernel, Output, Table
from zoo.ops.cpu.scratch import Memory, broadcast, clear, integers_at, memory_at
from zoo.ops.cpu.tensors import Matrix, first_rows, matrix, read, write
from zoo.ops.cpu.vectors import LANES, Tile, zeros
from zoo.ops.fftconv.cpu_fft import LEAF, SIZE, fft, fft_leaf
from zoo.ops.fftconv.cpu_gates import read_gated, write_gated

BLOCK = 64  # positions that are read or written at a time
BLOCKS = 3 * BLOCK  # vectors at the start of the scratch: two blocks, and one for a gate


@helper
def _times(re: Tile, im: Tile, table: Memory, index: int) -> tuple[Tile, Tile]:
    """Multiply by an entry of a complex table. With `re` and `im` swapped, in and out, it is the conjugate entry."""
    cos, sin = broadcast(table, 2 * index), broadcast(table, 2 * index + 1)
    return re * cos - im * sin, re * sin + im * cos


class Convolution(NamedTuple):
    """`y = post * conv(pre * u, taps)`. Given `dy`, the gradients instead, with that of `taps` for each group.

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
            x[2 * n], x[2 * n + 1] = _times(block[row] * (1 / size), later, twist, n)


@helper
def _untwist_taps(dtaps: Matrix, future: int, column: int, x: Memory, size: int, twist: Memory, block: Memory) -> None:
    for first in range(0, size, BLOCK):
        count = min(BLOCK, size - first)
        rounded = -(-count // LANES) * LANES  # as far as `write` may go. Past the last point, it must not reach lag 0
        for row in range(count):
            im, re = _times(x[2 * (first + row) + 1], x[2 * (first + row)], twist, first + row)
            block[row], block[BLOCK + row] = re * (1 / size), im * (-1 / size)
        write(dtaps, future + first, rounded, column, block)
        write(first_rows(dtaps, future), future + first - size, rounded if future else 0, column, block + BLOCK)


# The fields of a transform's plan.
FFT, LENGTH, ROWS, PLACES, CHIRP, GAINS, SOURCES, FACTORS = range(8)


class Transform(NamedTuple):
    """`r = T(x * gate)` or its adjoint, written as `y = r * y_gate` and `twin = r * twin_gate`.

    It also writes `product = x * partner`. `samples` has each sample's plan and first position, or one pair for all.
    """

    x: AnyInput
    gate: AnyInput
    partner: AnyInput
    product: Output
    y: Output
    y_gate: AnyInput
    twin: Output
    twin_gate: AnyInput
    samples: Table
    is_padded: bool
    rows_in: int
    rows_out: int
    width: int
    is_adjoint: bool


@Kernel
def transform(job: int, scratch: Memory, t: Transform) -> None:
    """Transform two tiles of channels, as the real and the imaginary part of one FFT."""
    pairs = -(-t.width // (2 * LANES))
    sample, column = job // pairs, job % pairs * 2 * LANES
    plan, start = integers_at(t.samples[2 * sample * t.is_padded]), t.samples[2 * sample * t.is_padded + 1]
    fft_plan, x, spare = integers_at(plan[FFT]), scratch + BLOCKS, scratch + 2 * BLOCK
    source, gate = matrix(t.x, sample, 0), matrix(t.gate, sample, 0)
    partner, product = matrix(t.partner, sample, 0), matrix(t.product, sample, 0)

    filled = 0 if t.is_adjoint else plan[LENGTH]
    clear(x + 2 * filled, 2 * (fft_plan[SIZE] - filled))
    for first in range(0, t.rows_in, BLOCK):
        count = min(BLOCK, t.rows_in - first)
        for half in range(2):
            block, at = scratch + half * BLOCK, column + half * LANES
            if product.rows:
                read(source, first, count, at, block)
                write_gated(product, partner, first, count, at, block, spare)
            read_gated(source, gate, first, count, at, block, spare)
        if t.is_adjoint:
            _from_bins(scratch, first, count, plan, x)
        else:
            _from_positions(scratch, first - start, count, plan, x)

    if plan[GAINS]:
        gains, leaf, flip = memory_at(plan[GAINS]), fft_plan[LEAF], t.is_adjoint
        for number in range(fft_plan[SIZE] // leaf):
            fft_leaf(x, fft_plan, number * leaf, False)
            for k in range(number * leaf, (number + 1) * leaf):
                x[2 * k + flip], x[2 * k + 1 - flip] = _times(x[2 * k + flip], x[2 * k + 1 - flip], gains, k)
            fft_leaf(x, fft_plan, number * leaf, True)
    else:
        fft(x, fft_plan, t.is_adjoint != 0)

    y, y_gate, twin, twin_gate = (
        matrix(t.y, sample, 0),
        matrix(t.y_gate, sample, 0),
        matrix(t.twin, sample, 0),
        matrix(t.twin_gate, sample, 0),
    )
    for first in range(0, t.rows_out, BLOCK):
        count, offset = min(BLOCK, t.rows_out - first), first if t.is_adjoint == 0 else first - start
        if offset < 0 or offset + count > plan[LENGTH if t.is_adjoint else ROWS]:
            clear(scratch, 2 * BLOCK)
        if t.is_adjoint:
            _to_positions(x, offset, count, plan, scratch)
        else:
            _to_bins(x, offset, count, plan, scratch)
        for half in range(2):
            write_gated(y, y_gate, first, count, column + half * LANES, scratch + half * BLOCK, spare)
            write_gated(twin, twin_gate, first, count, column + half * LANES, scratch + half * BLOCK, spare)


@helper
def _from_positions(block: Memory, first: int, count: int, plan: Any, x: Memory) -> None:
    places, chirp = integers_at(plan[PLACES]), memory_at(plan[CHIRP])
    for n in range(max(first, 0), min(first + count, plan[LENGTH])):
        at = 2 * places[n]
        x[at], x[at + 1] = _times(block[n - first], block[BLOCK + n - first], chirp, n)


@helper
def _to_positions(x: Memory, first: int, count: int, plan: Any, block: Memory) -> None:
    places, chirp = integers_at(plan[PLACES]), memory_at(plan[CHIRP])
    for n in range(max(first, 0), min(first + count, plan[LENGTH])):
        at = 2 * places[n]
        block[BLOCK + n - first], block[n - first] = _times(x[at + 1], x[at], chirp, n)


@helper
def _to_bins(x: Memory, first: int, count: int, plan: Any, block: Memory) -> None:
    sources, factors = integers_at(plan[SOURCES]), memory_at(plan[FACTORS])
    for row in range(first, min(first + count, plan[ROWS])):
        own, mirror = 2 * sources[2 * row], 2 * sources[2 * row + 1]
        a, b = _times(x[own], x[own + 1], factors, 2 * row), _times(x[mirror], x[mirror + 1], factors, 2 * row + 1)
        block[row - first], block[BLOCK + row - first] = a[0] + b[0], a[1] + b[1]


@helper
def _from_bins(block: Memory, first: int, count: int, plan: Any, x: Memory) -> None:
    sources, factors = integers_at(plan[SOURCES]), memory_at(plan[FACTORS])
    for entry in range(2 * first, 2 * min(first + count, plan[ROWS])):
        at, row = 2 * sources[entry], (entry >> 1) - first
        im, re = _times(block[BLOCK + row], block[row], factors, entry)
        x[at], x[at + 1] = x[at] + re, x[at + 1] + im
