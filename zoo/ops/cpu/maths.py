"""Compute elementary functions on vectors, to about the precision of float32. NaN stays NaN."""

import math
from collections.abc import Sequence

from numpy.polynomial import Chebyshev, Polynomial

from zoo.ops.cpu.vectors import Tile, elementwise

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, which then stands in the lowest bits
PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7)  # whole multiples of the first two are exact


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Evaluate by Horner's rule. The constant term comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


# Fitting (2^f − 1) / f keeps 2^0 exactly 1, so a state without decay does not drift.
_EXP2 = [
    1,
    *Chebyshev.interpolate(lambda f: (2 ** (f + 1e-9) - 1) / (f + 1e-9), 4, (-0.5, 0.5)).convert(kind=Polynomial).coef,
]


@elementwise
def exp2(x: Tile) -> Tile:
    x = x.if_below(-127, -127, x)  # these two limits give 0 and infinity
    x = x.like(128).if_below(x, 128, x)
    rounded = x + (ROUNDER + 127)
    return _polynomial(x - (rounded - (ROUNDER + 127)), _EXP2) * rounded.shifted_left(23)


@elementwise
def exp(x: Tile) -> Tile:
    return exp2(x * LOG2_E)


@elementwise
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp2(x * -LOG2_E))


@elementwise
def silu(x: Tile) -> Tile:
    return x * sigmoid(x)


@elementwise
def silu_slope(x: Tile) -> Tile:
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


@elementwise
def softplus(x: Tile) -> Tile:
    """Compute `log(1 + e^x)`, by the series of `log(1 + e) = 2 artanh(e / (2 + e))` for `e = e^−|x|`."""
    e = exp(-abs(x))
    s = e / (2 + e)
    return x.if_below(0, 0, x) + s * _polynomial(s * s, [2 / power for power in range(1, 15, 2)])


def _normal(x: Tile) -> tuple[Tile, Tile]:
    """Return the normal distribution function and `exp(−x² / 2)`, by formula 7.1.26 of Abramowitz and Stegun (1964)."""
    t, bell = 1 / (1 + abs(x) * (0.3275911 / math.sqrt(2))), exp2(x * x * (-LOG2_E / 2))
    tail = 0.5 * t * bell * _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    return x.if_below(0, tail, 1 - tail), bell


@elementwise
def gelu(x: Tile) -> Tile:
    return x * _normal(x)[0]


@elementwise
def gelu_slope(x: Tile) -> Tile:
    below, bell = _normal(x)
    return below + x * bell * (1 / math.sqrt(2 * math.pi))


@elementwise
def sign(x: Tile) -> Tile:
    return x.if_below(0, -1, (-x).if_below(0, 1, 0))


@elementwise
def rsqrt(x: Tile) -> Tile:
    return 1 / x.call("sqrt")


def _half_turns(x: Tile) -> tuple[Tile, Tile]:
    """Write `x` as `r + kπ` with `|r| ≤ π / 2`, and return `r` and `(−1)^k`."""
    k = (x * (1 / math.pi) + ROUNDER) - ROUNDER
    for part in PI_PARTS:
        x = x - k * part
    return x, 1 - 2 * abs(k - 2 * ((k * 0.5 + ROUNDER) - ROUNDER))


@elementwise
def sin(x: Tile) -> Tile:
    r, parity = _half_turns(x)
    return parity * r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])


@elementwise
def cos(x: Tile) -> Tile:
    r, parity = _half_turns(x)
    return parity * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in range(7)])
