"""The DFT of one tile as matrix products, inside a kernel. Nothing is divided by N.

A tile is a tuple of float32 matrices: `(re, im)`, or `(re,)` where it is real.
"""

import triton
import triton.language as tl

from zoo.ops.fftconv.rows.plan import Dft


@triton.jit
def analyse(z: tl.tuple, dft: Dft, n: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """`((F₁ A) ⊙ W) F₂`. `n` and `inside` come from `positions`."""
    peak = _peak(z, dft)
    z = _product(dft.down, scaled(z, 1 / peak), ON_LEFT=True, ADJOINT=False)
    z = times(z, _twiddles(dft, n, inside))
    if dft.across is not None:
        z = _product(dft.across, z, ON_LEFT=False, ADJOINT=False)
    return scaled(z, peak)


@triton.jit
def synthesise(z: tl.tuple, dft: Dft, n: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The adjoint of `analyse`."""
    peak = _peak(z, dft)
    z = scaled(z, 1 / peak)
    if dft.across is not None:
        z = _product(dft.across, z, ON_LEFT=False, ADJOINT=True)
    z = times(z, conjugate(_twiddles(dft, n, inside)))
    return scaled(_product(dft.down, z, ON_LEFT=True, ADJOINT=True), peak)


@triton.jit
def positions(dft: Dft, first_col: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """The time index of each entry of a tile, and whether it is more than padding."""
    i, j = tl.arange(0, ROWS)[:, None], first_col + tl.arange(0, COLS)[None, :]
    return i * dft.cols + j, (i < dft.rows) & (j < dft.cols)


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """A real `b` is a dct's gains, and takes the real part of `a`, which is the dct."""
    return (a[0] * b[0],) if len(b) == 1 else (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


@triton.jit
def scaled(z: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return (z[0] * factor,) if len(z) == 1 else (z[0] * factor, z[1] * factor)


@triton.jit
def conjugate(z: tl.tuple) -> tl.tuple:
    return z if len(z) == 1 else (z[0], -z[1])


@triton.jit
def _peak(z: tl.tuple, dft: Dft) -> tl.tensor:
    """Divided by this, a tile neither overflows nor vanishes in float16, whatever its range."""
    peak = 1.0
    if dft.down.dtype.element_ty == tl.float16:  # type: ignore[attr-defined]
        size = tl.abs(z[0]) if len(z) == 1 else tl.maximum(tl.abs(z[0]), tl.abs(z[1]))
        peak = tl.maximum(tl.max(size), 1e-30)
    return peak


@triton.jit
def _twiddles(dft: Dft, n: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return tl.load(dft.twiddles + n, inside, 0.0), tl.load(dft.twiddles + dft.rows * dft.cols + n, inside, 0.0)


@triton.jit
def _product(planes: tl.tensor, z: tl.tuple, ON_LEFT: tl.constexpr, ADJOINT: tl.constexpr) -> tl.tuple:
    SIDE: tl.constexpr = z[0].shape[0] if ON_LEFT else z[0].shape[1]
    PLANE: tl.constexpr = SIDE * SIDE
    at = planes + (3 * PLANE if ADJOINT else 0) + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    real_plane = tl.load(at)
    re = _dot(real_plane, z[0], None, ON_LEFT)
    im = _dot(tl.load(at + PLANE), z[0], None, ON_LEFT)
    if len(z) == 2:
        re = _dot(tl.load(at + 2 * PLANE), z[1], re, ON_LEFT)
        im = _dot(real_plane, z[1], im, ON_LEFT)
    return re, im


@triton.jit
def _dot(matrix: tl.tensor, part: tl.tensor, total: tl.tensor, ON_LEFT: tl.constexpr) -> tl.tensor:
    # For float32, plain TF32 would be off by 3e-4.
    PRECISION: tl.constexpr = "tf32x3" if matrix.dtype == tl.float32 else "ieee"
    if ON_LEFT:
        total = tl.dot(matrix, part.to(matrix.dtype), total, input_precision=PRECISION)
    else:
        total = tl.dot(part.to(matrix.dtype), matrix, total, input_precision=PRECISION)
    return total
