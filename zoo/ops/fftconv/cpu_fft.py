"""Compute a complex FFT of 16 signals at once, one in each lane, so it needs no shuffles and its twiddles are scalars.

Point n is the vectors 2n and 2n + 1. The forward FFT decimates in frequency and its adjoint in time, so a spectrum
stays in a scrambled order, which a product does not mind. Both go depth first, a leaf at a time: a caller can then
multiply a leaf of the spectrum and start back while that leaf is in the first cache.
"""

import cmath
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from numba import types

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.scratch import Memory, broadcast, load, memory_at, store
from zoo.ops.cpu.vectors import Lanes, Tile, across_rows
from zoo.ops.fftconv.cpu_plans import RADIX_COSTS

# A plan is integers: these three, and then each stage's radix, the size of its blocks and the address of its twiddles.
SIZE, LEAF, STAGES, FIRST_STAGE = range(4)

Point = tuple[Lanes, Lanes]


def _turned(z: Point, turn: complex) -> Point:
    """Multiply by a constant root of unity, without the products that it makes needless."""
    (re, im), c, s = z, round(turn.real, 12), round(turn.imag, 12)
    if s == 0:
        return z if c == 1 else (-re, -im)
    if c == 0:
        return (-im, re) if s == 1 else (im, -re)
    return re * c - im * s, re * s + im * c


def _small_dft(z: list[Point]) -> list[Point]:
    """Emit the DFT of a few points: by halves if they are even, and else by pairs of mirrored points."""
    size, half = len(z), len(z) // 2
    if size == 1:
        return z
    if size % 2 == 0:
        odd = [_turned(point, cmath.exp(-2j * math.pi * k / size)) for k, point in enumerate(_small_dft(z[1::2]))]
        pairs = list(zip(_small_dft(z[::2]), odd, strict=True))
        return [(a[0] + b[0], a[1] + b[1]) for a, b in pairs] + [(a[0] - b[0], a[1] - b[1]) for a, b in pairs]
    sums = [(z[n][0] + z[-n][0], z[n][1] + z[-n][1]) for n in range(1, half + 1)]
    differences = [(z[n][0] - z[-n][0], z[n][1] - z[-n][1]) for n in range(1, half + 1)]
    result = [(sum((s[0] for s in sums), z[0][0]), sum((s[1] for s in sums), z[0][1]))] * size
    for k in range(1, half + 1):
        angles = [2 * math.pi * k * n / size for n in range(1, half + 1)]
        even = [sum((s[part] * math.cos(a) for s, a in zip(sums, angles, strict=True)), z[0][part]) for part in (0, 1)]
        terms = [[d[part] * math.sin(a) for d, a in zip(differences, angles, strict=True)] for part in (0, 1)]
        re, im = (sum(others, first) for first, *others in terms)
        result[k], result[-k] = (even[0] + im, even[1] - re), (even[0] - im, even[1] + re)
    return result


@across_rows(lambda re, im: types.UniTuple(re, 2))
def _dft(re: Tile, im: Tile) -> tuple[Tile, Tile]:
    real, imaginary = zip(*_small_dft(list(zip(re, im, strict=True))), strict=True)
    return real, imaginary


@across_rows(lambda re, im, cos, sin: types.UniTuple(re, 2))
def _twiddled(re: Tile, im: Tile, cos: Tile, sin: Tile) -> tuple[Tile, Tile]:
    """Multiply each row but the first, whose twiddle is 1."""
    rows = list(zip(re, im, cos, sin, strict=True))[1:]
    return [re[0], *(a * c - b * s for a, b, c, s in rows)], [im[0], *(a * s + b * c for a, b, c, s in rows)]


@helper
def _no_stage(wanted: int, x: Memory, count: int, size: int, twiddles: Memory, is_adjoint: bool) -> None:
    pass


def _with_radix(other_stage: Callable[..., None], radix: int) -> Callable[..., None]:
    """Extend a stage by another radix. Each has its own loop, in which a butterfly stays in registers."""

    @helper
    def stage(wanted: int, x: Memory, count: int, size: int, twiddles: Memory, is_adjoint: bool) -> None:
        """Apply a stage to the blocks of `size` in `count` points. Swapping `re` and `im` conjugates a product."""
        if wanted != radix:
            other_stage(wanted, x, count, size, twiddles, is_adjoint)
            return
        step, at_re, at_im = 2 * (size // radix), int(is_adjoint), 1 - int(is_adjoint)
        for block in range(count // size):
            for j in range(size // radix):
                points, at = x + 2 * (block * size + j), 2 * radix * j
                re, im = load(points, at_re, radix, step), load(points, at_im, radix, step)
                if is_adjoint and j:
                    re, im = _twiddled(re, im, broadcast(twiddles, at, radix, 2), broadcast(twiddles, at + 1, radix, 2))
                re, im = _dft(re, im)
                if not is_adjoint and j:
                    re, im = _twiddled(re, im, broadcast(twiddles, at, radix, 2), broadcast(twiddles, at + 1, radix, 2))
                store(points, at_re, step, re)
                store(points, at_im, step, im)

    return stage


_stage = reduce(_with_radix, RADIX_COSTS, _no_stage)


@helper
def fft_leaf(x: Memory, plan: Any, first: int, is_adjoint: bool) -> None:
    """Do the FFT's work for the leaf at point `first`. Leaves must come in order.

    Forward, that is the stages of the blocks that begin with this leaf, after which its part of the spectrum is ready.
    The adjoint, which is the inverse without its 1 / N, does those of the blocks that end with it.
    """
    for number in range(plan[STAGES]):
        at = FIRST_STAGE + 3 * (plan[STAGES] - 1 - number if is_adjoint else number)
        radix, size, twiddles = plan[at], plan[at + 1], memory_at(plan[at + 2])
        count = max(size, plan[LEAF])
        start = first + plan[LEAF] - count if is_adjoint else first
        if count == plan[LEAF] or start % count == 0:
            _stage(radix, x + 2 * start, count, size, twiddles, is_adjoint)


@helper
def fft(x: Memory, plan: Any, is_adjoint: bool) -> None:
    for leaf in range(plan[SIZE] // plan[LEAF]):
        fft_leaf(x, plan, leaf * plan[LEAF], is_adjoint)


@helper
def times(re: Tile, im: Tile, table: Memory, index: int) -> tuple[Tile, Tile]:
    """Multiply by an entry of a complex table. With `re` and `im` swapped, in and out, it is the conjugate entry."""
    cos, sin = broadcast(table, 2 * index), broadcast(table, 2 * index + 1)
    return re * cos - im * sin, re * sin + im * cos
