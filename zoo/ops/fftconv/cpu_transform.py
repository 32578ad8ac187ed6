"""Compute real transforms of (B, L, D) on a CPU, from the tables of `cpu_plans.transform_plan`.

Two channels share one FFT, as its real and imaginary parts, and so would share round-off and NaN. Where they differ
much in size, each is therefore scaled to size 1 first, and one that is not finite is left out and comes back as NaN.
"""

import math
from typing import Any, NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Kernel, Output, Table
from zoo.ops.cpu.maths import sign
from zoo.ops.cpu.scratch import Memory, clear, integers_at, memory_at
from zoo.ops.cpu.tensors import matrix, read
from zoo.ops.cpu.vectors import LANES, Tile, elementwise, is_zero, zeros
from zoo.ops.fftconv.cpu_fft import LEAF, SIZE, fft, fft_leaf, times
from zoo.ops.fftconv.cpu_gates import BLOCK, BLOCKS, read_gated, write_gated

MAX_IMBALANCE = 16
# The fields of a transform's plan.
FFT, LENGTH, ROWS, PLACES, CHIRP, GAINS, SOURCES, FACTORS = range(8)


class Transform(NamedTuple):
    """The kernel computes `r = T(x * gate)` or its adjoint, and writes `y = r * y_gate` and `twin = r * twin_gate`.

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

    real, imaginary = _fill(t, sample, column, plan, start, scratch, False, zeros(1), zeros(1))
    if is_zero(_too_large(real, imaginary) + _too_large(imaginary, real)):
        real, imaginary = sign(real), sign(imaginary)  # a channel of zeros stays exactly so
    else:
        _fill(t, sample, column, plan, start, scratch, True, real, imaginary)
    is_scaled = not (is_zero(real - 1.0) and is_zero(imaginary - 1.0))

    if plan[GAINS]:
        gains, leaf, flip = memory_at(plan[GAINS]), fft_plan[LEAF], t.is_adjoint
        for number in range(fft_plan[SIZE] // leaf):
            fft_leaf(x, fft_plan, number * leaf, False)
            for k in range(number * leaf, (number + 1) * leaf):
                x[2 * k + flip], x[2 * k + 1 - flip] = times(x[2 * k + flip], x[2 * k + 1 - flip], gains, k)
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
        for row in range(count if is_scaled else 0):
            scratch[row], scratch[BLOCK + row] = scratch[row] * real, scratch[BLOCK + row] * imaginary
        for half in range(2):
            write_gated(y, y_gate, first, count, column + half * LANES, scratch + half * BLOCK, spare)
            write_gated(twin, twin_gate, first, count, column + half * LANES, scratch + half * BLOCK, spare)


@helper
def _fill(
    t: Transform,
    sample: int,
    column: int,
    plan: Any,
    start: int,
    scratch: Memory,
    is_scaled: bool,
    real: Tile,
    imaginary: Tile,
) -> tuple[Tile, Tile]:
    """Make the FFT's input, and return the size of each part. If it `is_scaled`, divide by the sizes that are given."""
    source, gate = matrix(t.x, sample, 0), matrix(t.gate, sample, 0)
    partner, product = matrix(t.partner, sample, 0), matrix(t.product, sample, 0)
    x, spare, filled = scratch + BLOCKS, scratch + 2 * BLOCK, 0 if t.is_adjoint else plan[LENGTH]
    real_size, imaginary_size = zeros(1), zeros(1)
    clear(x + 2 * filled, 2 * (integers_at(plan[FFT])[SIZE] - filled))
    for first in range(0, t.rows_in, BLOCK):
        count = min(BLOCK, t.rows_in - first)
        for half in range(2):
            block, at = scratch + half * BLOCK, column + half * LANES
            if product.rows:
                read(source, first, count, at, block)
                write_gated(product, partner, first, count, at, block, spare)
            read_gated(source, gate, first, count, at, block, spare)
        for row in range(count):
            real_size, imaginary_size = real_size + abs(scratch[row]), imaginary_size + abs(scratch[BLOCK + row])
        for row in range(count if is_scaled else 0):
            scratch[row], scratch[BLOCK + row] = _over(scratch[row], real), _over(scratch[BLOCK + row], imaginary)
        if t.is_adjoint:
            _from_bins(scratch, first, count, plan, x)
        else:
            _from_positions(scratch, first - start, count, plan, x)
    return real_size, imaginary_size


@elementwise
def _too_large(size: Tile, other: Tile) -> Tile:
    """Return 1 where `size` is not finite, or exceeds `MAX_IMBALANCE` times a nonzero `other`, and else 0.

    Such a channel would spoil the other one in the FFT that they share.
    """
    return size.if_below(math.inf, (-other).if_below(0, (MAX_IMBALANCE * other).if_below(size, 1, 0), 0), 1)


@elementwise
def _over(x: Tile, size: Tile) -> Tile:
    """Divide, or return 0 where `size` is 0 or not finite."""
    return size.if_below(math.inf, (-size).if_below(0, x / size, 0), 0)


@helper
def _from_positions(block: Memory, first: int, count: int, plan: Any, x: Memory) -> None:
    places, chirp = integers_at(plan[PLACES]), memory_at(plan[CHIRP])
    for n in range(max(first, 0), min(first + count, plan[LENGTH])):
        at = 2 * places[n]
        x[at], x[at + 1] = times(block[n - first], block[BLOCK + n - first], chirp, n)


@helper
def _to_positions(x: Memory, first: int, count: int, plan: Any, block: Memory) -> None:
    places, chirp = integers_at(plan[PLACES]), memory_at(plan[CHIRP])
    for n in range(max(first, 0), min(first + count, plan[LENGTH])):
        at = 2 * places[n]
        block[BLOCK + n - first], block[n - first] = times(x[at + 1], x[at], chirp, n)


@helper
def _to_bins(x: Memory, first: int, count: int, plan: Any, block: Memory) -> None:
    sources, factors = integers_at(plan[SOURCES]), memory_at(plan[FACTORS])
    for row in range(first, min(first + count, plan[ROWS])):
        own, mirror = 2 * sources[2 * row], 2 * sources[2 * row + 1]
        a, b = times(x[own], x[own + 1], factors, 2 * row), times(x[mirror], x[mirror + 1], factors, 2 * row + 1)
        block[row - first], block[BLOCK + row - first] = a[0] + b[0], a[1] + b[1]


@helper
def _from_bins(block: Memory, first: int, count: int, plan: Any, x: Memory) -> None:
    sources, factors = integers_at(plan[SOURCES]), memory_at(plan[FACTORS])
    for entry in range(2 * first, 2 * min(first + count, plan[ROWS])):
        at, row = 2 * sources[entry], (entry >> 1) - first
        im, re = times(block[BLOCK + row], block[row], factors, entry)
        x[at], x[at + 1] = x[at] + re, x[at + 1] + im
