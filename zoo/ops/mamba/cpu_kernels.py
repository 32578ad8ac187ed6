"""Run Mamba's scan on a CPU.

A job is a group of channels of one sample, and a vector holds one entry of 16 channels' states.
A few entries at a time stay in registers while a chunk of positions goes by. The forward pass keeps the state before
each chunk, from which the backward pass rebuilds that chunk's states in the cache.
"""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Input, Kernel, Output
from zoo.ops.cpu.maths import LOG2_E, exp2, sigmoid, silu, silu_slope, softplus
from zoo.ops.cpu.scratch import Memory, broadcast, clear, load
from zoo.ops.cpu.tensors import flipped, matrix, read, read_rows, write
from zoo.ops.cpu.vectors import LANES, row_sums, sum_rows, zeros

CHUNK, ENTRIES = 32, 4
# Blocks of a chunk's positions, at the start of the scratch:
U, RAW_STEP, STEP, DRIVE, Y, Z, DY, DDRIVE, DSTEP, BLOCKS = range(0, 10 * CHUNK, CHUNK)


class Scan(NamedTuple):
    """The kernel takes the arguments of `reference.fused`, with `A` and the states as (…, N, E).

    Given `dy`, it runs the backward pass.
    """

    u: Input
    delta: Input
    A: AnyInput
    B: Input
    C: Input
    D: Input
    z: Input
    dy: Input
    initial: AnyInput  # given `dy`, the gradient of the final state
    final: Output  # given `dy`, that of the initial state
    starts: Output  # (batch, chunks, N, E), which the backward pass reads
    y: Output  # given `dy`, the gradient of `z`
    du: Output
    ddelta: Output
    dB: Output  # (batch, groups, L, N), like `dC`
    dC: Output
    sums: Output  # (batch, N + 1, E), for `A` and `D`
    length: int
    width: int
    state_size: int
    group_size: int  # in vectors
    softplus: bool
    reverse: bool


def scratch_size(state_size: int, group_size: int) -> int:
    padded = -(-state_size // LANES) * LANES
    return BLOCKS + CHUNK * (2 * ENTRIES + 2 * padded + 2 * padded // LANES) + padded + group_size * (3 * padded + 1)


@Kernel
def scan(job: int, scratch: Memory, s: Scan) -> None:
    tiles, padded, chunks = -(-s.width // LANES), -(-s.state_size // LANES) * LANES, -(-s.length // CHUNK)
    groups, is_backward = -(-tiles // s.group_size), matrix(s.dy, 0, 0).rows > 0
    sample, group = job // groups, job % groups
    left, tiles = group * s.group_size * LANES, min(s.group_size, tiles - group * s.group_size)
    rebuilt = scratch + BLOCKS
    dB = rebuilt + 2 * ENTRIES * CHUNK  # it and dC have a vector for each position and entry, to sum over its lanes
    dC = dB + CHUNK * padded
    B = dC + CHUNK * padded
    C = B + CHUNK * padded // LANES
    start = C + CHUNK * padded // LANES
    own, pitch = start + padded, 3 * padded + 1  # for each 16 channels: A, the state or its gradient, dA and dD

    for tile in range(tiles):
        read(matrix(s.A, 0, 0), 0, padded, left + tile * LANES, own + tile * pitch)
        read(matrix(s.initial, sample, 0), 0, padded, left + tile * LANES, own + (tile * pitch + padded))
        clear(own + (tile * pitch + 2 * padded), padded + 1)
    for number in range(chunks):
        chunk = chunks - 1 - number if is_backward else number
        first, count, starts = chunk * CHUNK, min(CHUNK, s.length - chunk * CHUNK), matrix(s.starts, sample, chunk)
        read_rows(flipped(matrix(s.B, sample, 0), s.reverse), first, count, 0, padded // LANES, B)
        read_rows(flipped(matrix(s.C, sample, 0), s.reverse), first, count, 0, padded // LANES, C)
        clear(dB, 2 * CHUNK * padded if is_backward else 0)
        for tile in range(tiles):
            column, A = left + tile * LANES, own + tile * pitch
            _read_chunk(s, sample, first, count, column, scratch)
            if is_backward:
                read(starts, 0, padded, column, start)
                for n in range(0, s.state_size, ENTRIES):
                    _rebuild(scratch, count, A + n, start + n, B, C, n, padded, s.reverse, rebuilt, dC + n)
                    _go_back(scratch, count, A + n, B, C, n, padded, s.reverse, rebuilt, dB + n)
                _write_gradients(s, sample, first, count, column, scratch, A + 3 * padded)
            else:
                write(starts, 0, starts.rows, column, A + padded)
                for n in range(0, s.state_size, ENTRIES):
                    _advance(scratch, count, A + n, B, C, n, padded, s.reverse)
                _write_outputs(s, sample, first, count, column, scratch)
        if is_backward:
            for_B, for_C = (
                flipped(matrix(s.dB, sample, group), s.reverse),
                flipped(matrix(s.dC, sample, group), s.reverse),
            )
            for t in range(count):
                for n in range(0, padded, LANES):
                    for_B[first + t, n] = row_sums(load(dB, t * padded + n, LANES))
                    for_C[first + t, n] = row_sums(load(dC, t * padded + n, LANES))
    for tile in range(tiles):
        column, A, sums = left + tile * LANES, own + tile * pitch, matrix(s.sums, sample, 0)
        write(matrix(s.final, sample, 0), 0, padded, column, A + padded)
        write(sums, 0, s.state_size, column, A + 2 * padded)
        sums[s.state_size, column] = A[3 * padded]


@helper
def _read_chunk(s: Scan, sample: int, first: int, count: int, column: int, x: Memory) -> None:
    """Read 16 channels of a chunk. `Y` starts as the skip term.

    Backward, `DY` goes through the gate, and `Z` becomes the factor from `Y` to the gradient of `z`.
    """
    z, dy, skip = (
        flipped(matrix(s.z, sample, 0), s.reverse),
        flipped(matrix(s.dy, sample, 0), s.reverse),
        matrix(s.D, 0, 0)[0, column],
    )
    read(flipped(matrix(s.u, sample, 0), s.reverse), first, count, column, x + U)
    read(flipped(matrix(s.delta, sample, 0), s.reverse), first, count, column, x + RAW_STEP)
    read(z, first, count if z.rows else 0, column, x + Z)
    for t in range(count):
        x[STEP + t] = softplus(x[RAW_STEP + t]) if s.softplus else x[RAW_STEP + t]
        x[DRIVE + t], x[Y + t] = x[STEP + t] * x[U + t], skip * x[U + t]
    if dy.rows:
        read(dy, first, count, column, x + DY)
        for t in range(count if z.rows else 0):
            x[DY + t], x[Z + t] = x[DY + t] * silu(x[Z + t]), x[DY + t] * silu_slope(x[Z + t])
        clear(x + DDRIVE, 2 * CHUNK)


@helper
def _advance(x: Memory, count: int, A: Memory, B: Memory, C: Memory, n: int, padded: int, is_strict: bool) -> None:
    """Scan the entries from `n` on, whose state lies after `A`. If it `is_strict`, a position does not read itself."""
    rates, state = load(A, 0, ENTRIES) * LOG2_E, load(A, padded, ENTRIES)
    for t in range(count):
        decayed = exp2(rates * x[STEP + t]) * state
        state = decayed + x[DRIVE + t] * broadcast(B, t * padded + n, ENTRIES)
        x[Y + t] += sum_rows((decayed if is_strict else state) * broadcast(C, t * padded + n, ENTRIES))
    A[padded] = state


@helper
def _rebuild(
    x: Memory,
    count: int,
    A: Memory,
    start: Memory,
    B: Memory,
    C: Memory,
    n: int,
    padded: int,
    is_strict: bool,
    rebuilt: Memory,
    dC: Memory,
) -> None:
    """Repeat `_advance` from `start`, keep each position's decays and decayed state, and add to `dC`."""
    rates, state = load(A, 0, ENTRIES) * LOG2_E, load(start, 0, ENTRIES)
    for t in range(count):
        decays = exp2(rates * x[STEP + t])
        decayed = decays * state
        rebuilt[2 * t * ENTRIES], rebuilt[(2 * t + 1) * ENTRIES] = decays, decayed
        state = decayed + x[DRIVE + t] * broadcast(B, t * padded + n, ENTRIES)
        seen = decayed if is_strict else state
        x[Y + t] += sum_rows(seen * broadcast(C, t * padded + n, ENTRIES))
        dC[t * padded] = load(dC, t * padded, ENTRIES) + seen * x[DY + t]


@helper
def _go_back(
    x: Memory,
    count: int,
    A: Memory,
    B: Memory,
    C: Memory,
    n: int,
    padded: int,
    is_strict: bool,
    rebuilt: Memory,
    dB: Memory,
) -> None:
    rates, grad, dA = load(A, 0, ENTRIES), load(A, padded, ENTRIES), zeros(ENTRIES)
    for t in range(count - 1, -1, -1):
        later, grad = grad, grad + x[DY + t] * broadcast(C, t * padded + n, ENTRIES)
        dwritten = later if is_strict else grad
        dB[t * padded] = load(dB, t * padded, ENTRIES) + dwritten * x[DRIVE + t]
        x[DDRIVE + t] += sum_rows(dwritten * broadcast(B, t * padded + n, ENTRIES))
        dexponent = grad * load(rebuilt, (2 * t + 1) * ENTRIES, ENTRIES)
        x[DSTEP + t] += sum_rows(dexponent * rates)
        dA += dexponent * x[STEP + t]
        grad *= load(rebuilt, 2 * t * ENTRIES, ENTRIES)
    A[padded], A[2 * padded] = grad, load(A, 2 * padded, ENTRIES) + dA


@helper
def _write_outputs(s: Scan, sample: int, first: int, count: int, column: int, x: Memory) -> None:
    for t in range(count if matrix(s.z, sample, 0).rows else 0):
        x[Y + t] *= silu(x[Z + t])
    write(flipped(matrix(s.y, sample, 0), s.reverse), first, count, column, x + Y)


@helper
def _write_gradients(s: Scan, sample: int, first: int, count: int, column: int, x: Memory, dskip: Memory) -> None:
    skip, dz, total = matrix(s.D, 0, 0)[0, column], flipped(matrix(s.y, sample, 0), s.reverse), zeros(1)
    for t in range(count):
        dstep = x[DSTEP + t] + x[DDRIVE + t] * x[U + t]
        x[DSTEP + t] = dstep * sigmoid(x[RAW_STEP + t]) if s.softplus else dstep
        x[DDRIVE + t] = x[DDRIVE + t] * x[STEP + t] + skip * x[DY + t]
        x[Z + t] *= x[Y + t]
        total += x[DY + t] * x[U + t]
    dskip[0] += total
    write(flipped(matrix(s.du, sample, 0), s.reverse), first, count, column, x + DDRIVE)
    write(flipped(matrix(s.ddelta, sample, 0), s.reverse), first, count, column, x + DSTEP)
    write(dz, first, count if dz.rows else 0, column, x + Z)
