"""Normalise eight positions at a time in scratch. The next 16 channels of a position lie `pitch` vectors further on."""

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.maths import rsqrt
from zoo.ops.cpu.scratch import Memory, load
from zoo.ops.cpu.vectors import LANES, Tile, first_lanes, sum_lanes, zeros

ROWS = 8


@helper
def normalise(x: Memory, pitch: int, width: int, is_centred: bool, eps: float) -> Tile:
    """Normalise in place, and return the factor of each position. Lanes past `width` must be zero, and stay so."""
    vectors, total = -(-width // LANES), zeros(ROWS)
    if is_centred:
        for vector in range(vectors):
            total += load(x, vector * pitch, ROWS)
        mean, total = sum_lanes(total) * (1 / width), zeros(ROWS)
        for vector in range(vectors):
            x[vector * pitch] = first_lanes(load(x, vector * pitch, ROWS) - mean, width - vector * LANES)
    for vector in range(vectors):
        rows = load(x, vector * pitch, ROWS)
        total += rows * rows
    factor = rsqrt(sum_lanes(total) * (1 / width) + eps)
    for vector in range(vectors):
        x[vector * pitch] = load(x, vector * pitch, ROWS) * factor
    return factor


@helper
def normalise_backward(grad: Memory, normed: Memory, pitch: int, width: int, is_centred: bool, factor: Tile) -> None:
    """Turn the gradient of the normalised values into that of the inputs, in place."""
    vectors, mean, along = -(-width // LANES), zeros(ROWS), zeros(ROWS)
    for vector in range(vectors):
        rows = load(grad, vector * pitch, ROWS)
        mean += rows
        along += rows * load(normed, vector * pitch, ROWS)
    mean = sum_lanes(mean) * (1 / width) if is_centred else zeros(ROWS)
    along = sum_lanes(along) * (1 / width)
    for vector in range(vectors):
        at = vector * pitch
        grad[at] = (load(grad, at, ROWS) - mean - along * load(normed, at, ROWS)) * factor
