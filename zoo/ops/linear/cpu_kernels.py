"""Multiply matrices with AVX-512, keeping 6 × 64 of the sums in registers.

A job is a block of the result, over one part of the inner axis. It goes a slice of that axis at a time, and copies
the factors into scratch or checks them whole, so the loop that multiplies checks nothing.
"""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Input, Kernel, Output
from zoo.ops.cpu.scratch import Memory, broadcast, load, memory_at, prefetch
from zoo.ops.cpu.tensors import Matrix, address, is_plain, matrix, read, read_rows
from zoo.ops.cpu.vectors import LANES, Tile, zeros

ROWS, VECTORS = 6, 4  # in registers
DEPTH = 128  # of a slice, at which a panel of the right factor fits the first cache
ROW_STEP, PANEL = 48, VECTORS * LANES  # a block is a multiple of these
SHIFTS, RIGHT, LEFT = ROWS * VECTORS, (ROWS + 1) * VECTORS, (ROWS + 1 + DEPTH) * VECTORS  # in scratch, after a tile


class Product(NamedTuple):
    """The kernel takes these arguments, and computes `result[part] = left[:, part] @ right[part] + bias`.

    For a transposed `left`, it also writes the `sums` of its rows over that part.
    """

    left: AnyInput
    right: AnyInput
    bias: Input
    result: Output
    sums: Output
    rows: int
    columns: int
    inner: int
    block_rows: int
    block_columns: int
    part_size: int


def scratch_size(block_rows: int) -> int:
    return LEFT + (block_rows + LANES) * (DEPTH + LANES) // LANES


@Kernel
def multiply(job: int, scratch: Memory, p: Product) -> None:
    row_blocks, column_blocks = -(-p.rows // p.block_rows), -(-p.columns // p.block_columns)
    top, start = job % row_blocks * p.block_rows, job // row_blocks % column_blocks * p.block_columns
    part = job // (row_blocks * column_blocks)
    left, right, bias = matrix(p.left, 0, 0), matrix(p.right, 0, 0), matrix(p.bias, 0, 0)
    result, sums = matrix(p.result, part, 0), matrix(p.sums, part, 0)
    rows, stop = min(p.block_rows, p.rows - top), min(start + p.block_columns, p.columns)
    tile, shifts, panel, block = scratch, scratch + SHIFTS, scratch + RIGHT, scratch + LEFT
    first, last = part * p.part_size, min((part + 1) * p.part_size, p.inner)

    for k in range(first, last, DEPTH):
        depth, padded = min(DEPTH, last - k), -(-rows // ROWS) * ROWS
        if left.is_transposed:
            pitch = -(-padded // LANES)
            read_rows(left, k, depth, top, pitch, block)
            factors, row_step, depth_step = block, 1, pitch * LANES
            if start == 0:
                for vector in range(pitch):
                    total = sums[0, top + vector * LANES] if k > first else zeros(1)
                    for i in range(depth):
                        total += block[i * pitch + vector]
                    sums[0, top + vector * LANES] = total
        elif is_plain(left, k, depth) and top + padded <= left.rows:  # the processor then fetches while it multiplies
            factors, row_step, depth_step = memory_at(address(left, top, k)), left.row_bytes // 4, 1
        else:
            pitch = -(-depth // LANES)
            read_rows(left, top, padded, k, pitch, block)
            factors, row_step, depth_step = block, pitch * LANES, 1

        for column in range(start, stop, PANEL):
            count = min(-(-(stop - column) // LANES), VECTORS)
            read_rows(bias, 0, 1, column, count, shifts)
            for vector in range(count):
                read(right, k, depth, column + vector * LANES, panel + vector * DEPTH)
            for row in range(0, rows, ROWS):
                at = row * row_step
                if count == VECTORS:
                    sums_of_panel = _wide(factors, at, row_step, depth_step, panel, depth)
                    tile[0], tile[ROWS], tile[2 * ROWS], tile[3 * ROWS] = sums_of_panel
                else:
                    for vector in range(count):
                        tile[vector * ROWS] = _narrow(factors, at, row_step, depth_step, panel + vector * DEPTH, depth)
                _add(tile, count, result, top + row, column, shifts, k == first)


@helper
def _wide(left: Memory, at: int, row_step: int, depth_step: int, panel: Memory, depth: int) -> tuple[Tile, ...]:
    a, b, c, d = zeros(ROWS), zeros(ROWS), zeros(ROWS), zeros(ROWS)
    for k in range(depth):
        factors = broadcast(left, at + k * depth_step, ROWS, row_step)
        a += factors * panel[k]
        b += factors * panel[DEPTH + k]
        c += factors * panel[2 * DEPTH + k]
        d += factors * panel[3 * DEPTH + k]
    return a, b, c, d


@helper
def _narrow(left: Memory, at: int, row_step: int, depth_step: int, panel: Memory, depth: int) -> Tile:
    total = zeros(ROWS)
    for k in range(depth):
        total += broadcast(left, at + k * depth_step, ROWS, row_step) * panel[k]
    return total


@helper
def _add(tile: Memory, vectors: int, result: Matrix, top: int, start: int, bias: Memory, is_first: bool) -> None:
    """Add a tile to the result. The first one of its sum starts from the bias."""
    is_direct = is_plain(result, start, vectors * LANES)
    for row in range(top, min(top + ROWS, result.rows)):
        target, own = memory_at(address(result, row, start)), tile + (row - top)
        if is_direct and vectors == VECTORS:
            target[0] = load(own, 0, VECTORS, ROWS) + load(bias if is_first else target, 0, VECTORS)
            for vector in range(VECTORS):
                prefetch(address(result, row + 2 * ROWS, start + vector * LANES))
            continue
        for vector in range(vectors):
            column = start + vector * LANES
            result[row, column] = own[vector * ROWS] + (bias[vector] if is_first else result[row, column])
