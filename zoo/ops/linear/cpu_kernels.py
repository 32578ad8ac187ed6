"""A matrix product for AVX-512, which keeps 6 × 64 of its sums in registers.

A job is a block of the result, over one part of the inner axis. It copies both factors into scratch, a slice of that
axis at a time, so the loop that multiplies checks nothing.
"""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Input, Kernel, Output
from zoo.ops.cpu.scratch import Memory, broadcast
from zoo.ops.cpu.tensors import Matrix, matrix, read, read_rows
from zoo.ops.cpu.vectors import LANES, Tile, zeros

ROWS, VECTORS = 6, 4  # in registers
DEPTH = 128  # of a slice, at which a panel of the right factor fits the first cache
ROW_STEP, PANEL = 48, VECTORS * LANES  # a block is a multiple of these


class Product(NamedTuple):
    """`result[part] = left[:, part] @ right[part] + bias`, and for a transposed `left` its `sums` over that part."""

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
    return ROWS * VECTORS + VECTORS * DEPTH + (block_rows + LANES) * (DEPTH + LANES) // LANES


@Kernel
def multiply(job: int, scratch: Memory, p: Product) -> None:
    row_blocks, column_blocks = -(-p.rows // p.block_rows), -(-p.columns // p.block_columns)
    top, start = job % row_blocks * p.block_rows, job // row_blocks % column_blocks * p.block_columns
    part = job // (row_blocks * column_blocks)
    left, right, bias = matrix(p.left, 0, 0), matrix(p.right, 0, 0), matrix(p.bias, 0, 0)
    result, sums = matrix(p.result, part, 0), matrix(p.sums, part, 0)
    rows, stop = min(p.block_rows, p.rows - top), min(start + p.block_columns, p.columns)
    tile, panel, block = scratch, scratch + ROWS * VECTORS, scratch + (ROWS * VECTORS + VECTORS * DEPTH)
    first, last = part * p.part_size, min((part + 1) * p.part_size, p.inner)

    for k in range(first, last, DEPTH):
        depth, padded = min(DEPTH, last - k), -(-rows // ROWS) * ROWS
        if left.is_transposed:
            pitch = -(-padded // LANES)
            read_rows(left, k, depth, top, pitch, block)
            row_step, depth_step = 1, pitch * LANES
            if start == 0:
                for vector in range(pitch):
                    total = sums[0, top + vector * LANES] if k > first else zeros(1)
                    for i in range(depth):
                        total += block[i * pitch + vector]
                    sums[0, top + vector * LANES] = total
        else:
            pitch = -(-depth // LANES)
            read_rows(left, top, padded, k, pitch, block)
            row_step, depth_step = pitch * LANES, 1

        for column in range(start, stop, PANEL):
            count = min(-(-(stop - column) // LANES), VECTORS)
            for vector in range(count):
                read(right, k, depth, column + vector * LANES, panel + vector * DEPTH)
            for row in range(0, rows, ROWS):
                if count == VECTORS:
                    _wide(block, row * row_step, row_step, depth_step, panel, depth, tile)
                else:
                    for vector in range(count):
                        tile[vector * ROWS] = _narrow(
                            block, row * row_step, row_step, depth_step, panel + vector * DEPTH, depth
                        )
                _add(tile, result, top + row, column, count, bias, k == first)


@helper
def _wide(block: Memory, at: int, row_step: int, depth_step: int, panel: Memory, depth: int, tile: Memory) -> None:
    a, b, c, d = zeros(ROWS), zeros(ROWS), zeros(ROWS), zeros(ROWS)
    for k in range(depth):
        factors = broadcast(block, at + k * depth_step, ROWS, row_step)
        a += factors * panel[k]
        b += factors * panel[DEPTH + k]
        c += factors * panel[2 * DEPTH + k]
        d += factors * panel[3 * DEPTH + k]
    tile[0], tile[ROWS], tile[2 * ROWS], tile[3 * ROWS] = a, b, c, d


@helper
def _narrow(block: Memory, at: int, row_step: int, depth_step: int, panel: Memory, depth: int) -> Tile:
    total = zeros(ROWS)
    for k in range(depth):
        total += broadcast(block, at + k * depth_step, ROWS, row_step) * panel[k]
    return total


@helper
def _add(tile: Memory, result: Matrix, top: int, start: int, count: int, bias: Matrix, is_first: bool) -> None:
    for vector in range(count):
        column = start + vector * LANES
        shift = bias[0, column]
        for row in range(ROWS):
            result[top + row, column] = tile[vector * ROWS + row] + (shift if is_first else result[top + row, column])
