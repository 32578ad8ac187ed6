"""Run the scans of GLA and of the delta rule on a CPU, a position at a time. With `a = exp(g)`, both are

    S_t = diag(a_t) S_{t−1} + k_t u_tᵀ,    y_t = S_tᵀ q_t

GLA has `u = v`. The delta rule has `u = β e`, with the error `e = v − (diag(a) S)ᵀ k`.

Each column of the state is a recurrence of its own, so `scan_columns` puts 16 in a vector, and finds `y`, or backward
the gradient of `v`. Once `u` and that gradient are known, each row is one too, so `scan_rows` puts 16 rows in a vector,
and finds the gradients of `q`, `k` and `g`. Neither sums over lanes in its inner loop.
"""

from typing import NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Input, Kernel, Output
from zoo.ops.cpu.maths import exp
from zoo.ops.cpu.scratch import Memory, broadcast, clear, load
from zoo.ops.cpu.tensors import Matrix, flipped, matrix, read, read_rows, write
from zoo.ops.cpu.vectors import LANES, row_sums, sum_rows, zeros

CHUNK, ROWS = 32, 8  # positions in scratch, and vectors of the state in registers


class Columns(NamedTuple):
    """`scan_columns` takes these arguments.

    Signals are (B, H, L, ·), and states (B, H, N, P). Without `beta` it is GLA.
    Backward, `v` is the gradient of the output and `y` that of the values. The states are gradients too.
    """

    q: Input
    k: Input
    v: Input
    g: Input
    beta: Input
    initial: Input
    y: Output
    final: Output
    errors: Output  # which the backward pass reads
    dbeta: Output  # (B, H, vectors of P, L), to be summed
    heads: int
    length: int
    state_size: int
    width: int
    group_size: int  # the vectors of columns in a job, which reads `q`, `k` and `g` once for them all
    reverse: bool
    is_backward: bool


def columns_scratch_size(vectors: int, group_size: int) -> int:
    return 3 * CHUNK + (4 * CHUNK + 1 + LANES * group_size) * vectors


@Kernel
def scan_columns(job: int, scratch: Memory, s: Columns) -> None:
    tiles, vectors, chunks = -(-s.width // LANES), -(-s.state_size // LANES), -(-s.length // CHUNK)
    groups, size, pitch = -(-tiles // s.group_size), -(-s.state_size // ROWS) * ROWS, vectors * LANES
    sample, head, start = job // groups // s.heads, job // groups % s.heads, job % groups * s.group_size
    x, betas, errors, q = scratch, scratch + CHUNK, scratch + 2 * CHUNK, scratch + 3 * CHUNK
    k, a, states, stop = (
        q + CHUNK * vectors,
        q + 2 * CHUNK * vectors,
        q + (4 * CHUNK + 1) * vectors,
        min(start + s.group_size, tiles),
    )
    beta = flipped(matrix(s.beta, sample, head), s.reverse)
    stored_errors = flipped(matrix(s.errors, sample, head), s.reverse)

    for tile in range(start, stop):
        read(matrix(s.initial, sample, head), 0, size, tile * LANES, states + (tile - start) * pitch)
    for number in range(chunks):
        first = (chunks - 1 - number if s.is_backward else number) * CHUNK
        count = min(CHUNK, s.length - first)
        read_rows(flipped(matrix(s.q, sample, head), s.reverse), first, count, 0, vectors, q)
        read_rows(flipped(matrix(s.k, sample, head), s.reverse), first, count, 0, vectors, k)
        _read_decays(flipped(matrix(s.g, sample, head), s.reverse), first, count, 0, vectors, a)
        read(beta, first, count if beta.rows else 0, 0, betas)
        for index in range(count * vectors if beta.rows and not s.is_backward else 0):
            a[CHUNK * vectors + index] = a[index] * k[index]
        for tile in range(start, stop):
            column, state = tile * LANES, states + (tile - start) * pitch
            read(flipped(matrix(s.v, sample, head), s.reverse), first, count, column, x)
            if not beta.rows:
                _scan_gla(q, k, a, pitch, size, x, errors, state, count, s.is_backward)
            elif s.is_backward:
                read(stored_errors, first, CHUNK, column, errors)
                _go_back_through_the_delta_rule(q, k, a, pitch, size, x, betas, errors, state, count)
                _write_sums(matrix(s.dbeta, sample, head), tile, first, errors)
            else:
                _advance_the_delta_rule(q, k, a, pitch, size, x, betas, errors, state, count)
                write(stored_errors, first, count, column, errors)
            write(flipped(matrix(s.y, sample, head), s.reverse), first, count, column, x if beta.rows else errors)
    for tile in range(start, stop):
        write(matrix(s.final, sample, head), 0, size, tile * LANES, states + (tile - start) * pitch)


@helper
def _read_decays(g: Matrix, first: int, count: int, column: int, vectors: int, decays: Memory) -> None:
    """Read as `read_rows` does, and take the exponential. A single column stands for all."""
    if g.columns == 1:
        read(g, first, count, 0, decays)
        for t in range(count - 1, -1, -1):
            decay = exp(broadcast(decays, t * LANES))
            for vector in range(vectors):
                decays[t * vectors + vector] = decay
    else:
        read_rows(g, first, count, column, vectors, decays)
        for index in range(count * vectors):
            decays[index] = exp(decays[index])


@helper
def _write_sums(sums: Matrix, row: int, first: int, block: Memory) -> None:
    """Write the sum over the lanes of each of a chunk's vectors, in the order of the scan."""
    for t in range(0, CHUNK, LANES):
        sums[row, first + t] = row_sums(load(block, t, LANES))


@helper
def _scan_gla(
    q: Memory,
    k: Memory,
    a: Memory,
    pitch: int,
    size: int,
    x: Memory,
    y: Memory,
    state: Memory,
    count: int,
    is_backward: bool,
) -> None:
    """Find a chunk's outputs `y` from its values `x`, or backward the gradients of the values from theirs."""
    clear(y, count)
    for n in range(0, size, ROWS):
        rows = load(state, n, ROWS)
        if is_backward:
            for t in range(count - 1, -1, -1):
                rows += broadcast(q, t * pitch + n, ROWS) * x[t]
                y[t] += sum_rows(broadcast(k, t * pitch + n, ROWS) * rows)
                rows *= broadcast(a, t * pitch + n, ROWS)
        else:
            for t in range(count):
                rows = broadcast(a, t * pitch + n, ROWS) * rows + broadcast(k, t * pitch + n, ROWS) * x[t]
                y[t] += sum_rows(broadcast(q, t * pitch + n, ROWS) * rows)
        state[n] = rows


@helper
def _advance_the_delta_rule(
    q: Memory,
    k: Memory,
    a: Memory,
    pitch: int,
    size: int,
    x: Memory,
    betas: Memory,
    errors: Memory,
    state: Memory,
    count: int,
) -> None:
    """Turn a chunk's values `x` into its outputs, and keep the errors. `a ⊙ k` lies after `a`.

    Each pass over the state also finds what the new state holds under the next key.
    """
    decayed_keys, held = a + CHUNK * pitch // LANES, zeros(ROWS)
    for n in range(0, size, ROWS):
        held += broadcast(decayed_keys, n, ROWS) * load(state, n, ROWS)
    for t in range(count):
        errors[t] = x[t] - sum_rows(held)
        at, u, held, y = t * pitch, errors[t] * broadcast(betas, t * LANES), zeros(ROWS), zeros(ROWS)
        for n in range(0, size, ROWS):
            rows = broadcast(a, at + n, ROWS) * load(state, n, ROWS) + broadcast(k, at + n, ROWS) * u
            state[n] = rows
            y += broadcast(q, at + n, ROWS) * rows
            held += broadcast(decayed_keys, at + pitch + n, ROWS) * rows
        x[t] = sum_rows(y)


@helper
def _go_back_through_the_delta_rule(
    q: Memory,
    k: Memory,
    a: Memory,
    pitch: int,
    size: int,
    x: Memory,
    betas: Memory,
    errors: Memory,
    grad: Memory,
    count: int,
) -> None:
    """Turn the gradients `x` of a chunk's outputs into those of its values, and the errors into terms of β's."""
    for t in range(count - 1, -1, -1):
        at, dy, terms = t * pitch, x[t], zeros(ROWS)
        for n in range(0, size, ROWS):
            rows = load(grad, n, ROWS) + broadcast(q, at + n, ROWS) * dy
            grad[n] = rows
            terms += broadcast(k, at + n, ROWS) * rows
        du = sum_rows(terms)
        dv = du * broadcast(betas, t * LANES)
        for n in range(0, size, ROWS):
            grad[n] = broadcast(a, at + n, ROWS) * (load(grad, n, ROWS) - broadcast(k, at + n, ROWS) * dv)
        x[t], errors[t] = dv, errors[t] * du


class Rows(NamedTuple):
    """`scan_rows` takes these arguments.

    The states are transposed, (B, H, P, N). For the delta rule, `v` holds the errors, and `dv` is given.
    """

    q: Input
    k: Input
    v: Input
    g: Input
    beta: Input
    dy: Input
    dv: Input
    initial: AnyInput
    dfinal: AnyInput
    dq: Output
    dk: Output
    dg: Output  # for one decay a head, (B, H, vectors of N, L), to be summed
    heads: int
    length: int
    state_size: int
    width: int
    reverse: bool


Q, K, A, DQ, DK, DG, DECAYED = range(0, 7 * CHUNK, CHUNK)  # blocks at the start of the scratch


def rows_scratch_size(vectors: int, length: int) -> int:
    return DECAYED + CHUNK * ROWS + (3 * CHUNK + LANES * (1 + -(-length // CHUNK))) * vectors


@Kernel
def scan_rows(job: int, scratch: Memory, s: Rows) -> None:
    """Scan once to find the state before each chunk, and then go back through the chunks."""
    tiles, vectors, chunks = -(-s.state_size // LANES), -(-s.width // LANES), -(-s.length // CHUNK)
    sample, head, tile = job // tiles // s.heads, job // tiles % s.heads, job % tiles
    column, pitch, x = tile * LANES, vectors * LANES, scratch
    u = scratch + (DECAYED + CHUNK * ROWS)
    dy, dv, grad = u + CHUNK * vectors, u + 2 * CHUNK * vectors, u + 3 * CHUNK * vectors
    starts, dvalues = grad + pitch, flipped(matrix(s.dv, sample, head), s.reverse)

    read(matrix(s.initial, sample, head), 0, pitch, column, starts)
    for chunk in range(chunks - 1):
        _read_writes(s, sample, head, chunk * CHUNK, CHUNK, column, vectors, x, u)
        for p in range(0, s.width, ROWS):
            state = load(starts, chunk * pitch + p, ROWS)
            for t in range(CHUNK):
                state = x[A + t] * state + x[K + t] * broadcast(u, t * pitch + p, ROWS)
            starts[(chunk + 1) * pitch + p] = state

    read(matrix(s.dfinal, sample, head), 0, pitch, column, grad)
    for chunk in range(chunks - 1, -1, -1):
        first, count = chunk * CHUNK, min(CHUNK, s.length - chunk * CHUNK)
        _read_writes(s, sample, head, first, count, column, vectors, x, u)
        read(flipped(matrix(s.q, sample, head), s.reverse), first, count, column, x + Q)
        read_rows(flipped(matrix(s.dy, sample, head), s.reverse), first, count, 0, vectors, dy)
        read_rows(dvalues, first, count if dvalues.rows else 0, 0, vectors, dv)
        clear(x + DQ, 3 * CHUNK)
        for p in range(0, s.width, ROWS):
            _differentiate(x, u, dy, dv, dvalues.rows > 0, p, pitch, starts + (chunk * pitch + p), grad + p, count)
        write(flipped(matrix(s.dq, sample, head), s.reverse), first, count, column, x + DQ)
        write(flipped(matrix(s.dk, sample, head), s.reverse), first, count, column, x + DK)
        if matrix(s.g, sample, head).columns == 1:
            _write_sums(matrix(s.dg, sample, head), tile, first, x + DG)
        else:
            write(flipped(matrix(s.dg, sample, head), s.reverse), first, count, column, x + DG)


@helper
def _read_writes(
    s: Rows, sample: int, head: int, first: int, count: int, column: int, vectors: int, x: Memory, u: Memory
) -> None:
    """Read what changes the state: the keys, the decays and `u`."""
    beta = flipped(matrix(s.beta, sample, head), s.reverse)
    read(flipped(matrix(s.k, sample, head), s.reverse), first, count, column, x + K)
    _read_decays(flipped(matrix(s.g, sample, head), s.reverse), first, count, column, 1, x + A)
    read_rows(flipped(matrix(s.v, sample, head), s.reverse), first, count, 0, vectors, u)
    if beta.rows:
        read(beta, first, count, 0, x + Q)
        for t in range(count):
            for vector in range(vectors):
                u[t * vectors + vector] *= broadcast(x + Q, t * LANES)


@helper
def _differentiate(
    x: Memory,
    u: Memory,
    dy: Memory,
    dv: Memory,
    is_delta: bool,
    p: int,
    pitch: int,
    start: Memory,
    dstate: Memory,
    count: int,
) -> None:
    """Add what the columns from `p` on give to a chunk's gradients, and move `dstate` to the chunk's start."""
    state = load(start, 0, ROWS)
    for t in range(count):
        decayed = x[A + t] * state
        x[DECAYED + t * ROWS] = decayed
        state = decayed + x[K + t] * broadcast(u, t * pitch + p, ROWS)
        x[DQ + t] += sum_rows(state * broadcast(dy, t * pitch + p, ROWS))
    grad = load(dstate, 0, ROWS)
    for t in range(count - 1, -1, -1):
        at, decayed = t * pitch + p, load(x, DECAYED + t * ROWS, ROWS)
        grad += x[Q + t] * broadcast(dy, at, ROWS)
        x[DK + t] += sum_rows(grad * broadcast(u, at, ROWS))
        if is_delta:
            x[DK + t] -= sum_rows(decayed * broadcast(dv, at, ROWS))
            grad -= x[K + t] * broadcast(dv, at, ROWS)
        x[DG + t] += sum_rows(grad * decayed)
        grad *= x[A + t]
    dstate[0] = grad
