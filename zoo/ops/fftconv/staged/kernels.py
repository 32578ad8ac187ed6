"""Define the two Triton kernels: one stage of a transform, and the middle of a filter.

A tile is (channels, positions), so the data is the left operand and the matrix stays on the chip.
Offsets are int64, since they pass 2³¹ at real sizes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.dispatch.hardware import is_interpreted
from zoo.ops.launching import Rows

INTERPRETED = tl.constexpr(is_interpreted())


class Side(NamedTuple):
    """A Side says where a stage reads or writes: at `places[g, i] + offset`, if that lies within `length`."""

    places: Tensor  # (groups, size)
    size: int
    length: int
    offset: int


@triton.jit
def stage(
    x: Rows,
    gate_in: Rows,
    partner: tl.tensor | None,
    product: tl.tensor | None,
    y: tl.tensor,
    gate_out: Rows,
    twin: tl.tensor | None,
    gate_twin: Rows,
    matrices: tl.tensor,
    errors: tl.tensor | None,
    source: Side,
    target: Side,
    width: tl.tensor,
    groups: tl.tensor,
    groups_per_matrix: tl.tensor,
    ADJOINT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write `y = gate_out ⊙ M (gate_in ⊙ x)`.

    Where they are given, also write `twin`, which is `y` with `gate_twin` as its gate, and `product = x ⊙ partner`.
    """
    program, out_blocks, blocks = tl.program_id(0), target.size // BLOCK_OUT, (width + CHANNELS - 1) // CHANNELS
    out_block, program = program % out_blocks, program // out_blocks
    d = (program % blocks * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    group, sample = program // blocks % groups, (program // blocks // groups).to(tl.int64)
    i = out_block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    first_entry = (group // groups_per_matrix).to(tl.int64) * source.size * target.size

    total = tl.zeros((CHANNELS, BLOCK_OUT), tl.float32)
    for first in range(0, source.size, BLOCK_IN):
        j = first + tl.arange(0, BLOCK_IN)
        position, inside = _positions(source, group, j, d < width)
        row = sample * source.length + position
        tile = tl.load(x.data + row * x.stride + d, inside, 0.0)
        if product is not None:
            once = inside & (out_block == 0)
            tl.store(product + row * width + d, tile.to(tl.float32) * tl.load(partner + row * width + d, once), once)
        if ADJOINT:
            entries = first_entry + (j[:, None] * target.size + i[None, :])
        else:
            entries = first_entry + (j[:, None] + i[None, :] * source.size)
        tile = _gated(tile, gate_in, row, d, inside)
        total = _dot(tile, tl.load(matrices + entries), total)
        if errors is not None:
            total = _dot(tile, tl.load(errors + entries), total)

    position, inside = _positions(target, group, i, d < width)
    row = sample * target.length + position
    total = total.to(matrices.dtype.element_ty)  # the tile changes its layout now, at half the size
    if twin is not None:
        tl.store(twin + row * width + d, _gated(total, gate_twin, row, d, inside), inside)
    tl.store(y + row * width + d, _gated(total, gate_out, row, d, inside), inside)


@triton.jit
def inner(
    x: tl.tensor,
    saved: tl.tensor | None,
    gains: tl.tensor,
    y: tl.tensor,
    dgains: tl.tensor | None,
    matrices: tl.tensor | None,
    errors: tl.tensor | None,
    source: Side,
    target: Side,
    scale: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    batch: tl.tensor,
    samples: tl.tensor,
    SHARED: tl.constexpr,
    COMPLEX: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write `y = scale · Mᵀ (gains ⊙ M x)` for a run of `samples`. Without matrices, M is the identity.

    With `saved` it is the backward pass: the gains are conjugated, and `dgains = scale · M x ⊙ conj(M saved)`.
    Where the samples share their gains, `dgains` has one sum for each run.
    """
    program, blocks, i = tl.program_id(0), (width + CHANNELS - 1) // CHANNELS, tl.arange(0, SIZE)
    d = (program % blocks * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    group, run = program // blocks % groups, program // blocks // groups
    position, inside = _positions(source, group, i, d < width)
    bins, has_bin = _positions(target, group, 2 * tl.arange(0, SIZE // 2) if COMPLEX else i, d < width)
    at, at_bins = position.to(tl.int64) * width + d, bins.to(tl.int64) * width + d
    entries = group.to(tl.int64) * (SIZE * SIZE) + (i[:, None] * SIZE + i[None, :])
    matrix = None if matrices is None else tl.load(matrices + entries)
    error = None if errors is None else tl.load(errors + entries)
    if SHARED:
        factors = _load_bins(gains + at_bins, has_bin, width, COMPLEX)
    sums = (tl.zeros(at_bins.shape, tl.float32), tl.zeros(at_bins.shape, tl.float32))

    for sample in tl.range(run * samples, tl.minimum((run + 1) * samples, batch), num_stages=STAGES):
        start = tl.cast(sample, tl.int64) * source.length * width
        start_bins = tl.cast(sample, tl.int64) * target.length * width
        spectrum = _product(tl.load(x + start + at, inside, 0.0), matrix, error, TRANSPOSED=True)
        spectrum = _parts(spectrum * scale, COMPLEX)
        if saved is not None:
            before = _product(tl.load(saved + start + at, inside, 0.0), matrix, error, TRANSPOSED=True)
            correlation = _times(spectrum, _parts(before, COMPLEX), CONJUGATE=True)
            if SHARED:
                sums = (sums[0] + correlation[0], sums[1] + correlation[len(correlation) - 1])
            else:
                _store_bins(dgains + start_bins + at_bins, correlation, has_bin, width, COMPLEX)
        if not SHARED:
            factors = _load_bins(gains + start_bins + at_bins, has_bin, width, COMPLEX)
        parts = _times(spectrum, factors, CONJUGATE=saved is not None)
        filtered = tl.reshape(tl.join(parts[0], parts[1]), (CHANNELS, SIZE)) if COMPLEX else parts[0]
        tl.store(y + start + at, _product(filtered, matrix, error, TRANSPOSED=False), inside)

    if SHARED and saved is not None:
        _store_bins(dgains + run.to(tl.int64) * target.length * width + at_bins, sums, has_bin, width, COMPLEX)


@triton.jit
def _positions(side: Side, group: tl.tensor, index: tl.tensor, has_channel: tl.tensor) -> tl.tuple:
    position = tl.load(side.places + group * side.size + index)[None, :] + side.offset
    return position, has_channel & (position >= 0) & (position < side.length)


@triton.jit
def _gated(tile: tl.tensor, gate: Rows, row: tl.tensor, d: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if gate.data is not None:
        tile = tile.to(tl.float32) * tl.load(gate.data + row * gate.stride + d, inside, 0.0).to(tl.float32)
    return tile


@triton.jit
def _load_bins(at: tl.tensor, inside: tl.tensor, width: tl.tensor, COMPLEX: tl.constexpr) -> tl.tuple:
    """Load bins as `(re,)` or `(re, im)`. An imaginary part lies in the row after its real part."""
    re = tl.load(at, inside, 0.0).to(tl.float32)
    return (re, tl.load(at + width, inside, 0.0).to(tl.float32)) if COMPLEX else (re,)


@triton.jit
def _store_bins(at: tl.tensor, parts: tl.tuple, inside: tl.tensor, width: tl.tensor, COMPLEX: tl.constexpr) -> None:
    tl.store(at, parts[0], inside)
    if COMPLEX:
        tl.store(at + width, parts[1], inside)


@triton.jit
def _parts(tile: tl.tensor, COMPLEX: tl.constexpr) -> tl.tuple:
    """Split a tile into `(re, im)`, or return `(tile,)` if it is real.

    A thread holds neighbouring columns of a product, so the split is free.
    """
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))) if COMPLEX else (tile,)


@triton.jit
def _times(a: tl.tuple, b: tl.tuple, CONJUGATE: tl.constexpr) -> tl.tuple:
    """Return `a ⊙ b`, or `a ⊙ conj(b)` with `CONJUGATE`."""
    if len(a) == 1:
        product = (a[0] * b[0],)
    else:
        b_im = -b[1] if CONJUGATE else b[1]
        product = (a[0] * b[0] - a[1] * b_im, a[0] * b_im + a[1] * b[0])
    return product


@triton.jit
def _product(tile: tl.tensor, matrix: tl.tensor | None, error: tl.tensor | None, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if matrix is None:
        total = tile.to(tl.float32)
    else:
        total = _dot(tile, matrix.T if TRANSPOSED else matrix, None)
        if error is not None:
            total = _dot(tile, error.T if TRANSPOSED else error, total)
    return total


@triton.jit
def _dot(tile: tl.tensor, matrix: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    tile = tile.to(matrix.dtype)
    if INTERPRETED:  # Triton's interpreter cannot multiply in bfloat16
        tile, matrix = tile.to(tl.float32), matrix.to(tl.float32)
    # For float32, plain TF32 would be off by 3e-4.
    return tl.dot(tile, matrix, total, input_precision="tf32x3" if matrix.dtype == tl.float32 else "ieee")
