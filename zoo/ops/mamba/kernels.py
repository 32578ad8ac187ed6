"""Define the Triton kernels of Mamba's scan.

One warp walks down a segment of the sequence with a few channels, and holds their states in registers.
It loads a chunk of STEPS positions as tiles, (·, STEPS), and splits them into steps. The forward pass keeps the state
before each chunk, and the backward pass rebuilds the rest. States are (CHANNELS, STATES).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.launching import Rows

LOG2_E = tl.constexpr(1.4426950408889634)
MAX_STATES_IN_PARTS = tl.constexpr(32)


class Scan(NamedTuple):
    u: Rows
    delta: Rows
    A: Tensor
    B: Rows
    C: Rows
    D: Tensor | None
    z: Rows
    batch: int
    length: int
    width: int
    state_size: int
    chunks: int  # in a segment


class Place(NamedTuple):
    sample: tl.tensor
    segment: tl.tensor
    block: tl.tensor  # of channels
    e: tl.tensor  # (CHANNELS, 1)
    n: tl.tensor  # (STATES, 1)
    entry: tl.tensor  # of each number in an (E, N) state
    has_entry: tl.tensor


@triton.jit
def forward(
    scan: Scan,
    initial: tl.tensor | None,
    y: tl.tensor | None,
    final: tl.tensor,
    decays: tl.tensor | None,
    checkpoints: tl.tensor | None,
    SOFTPLUS: tl.constexpr,
    REVERSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Scan each segment from its `initial` state to its `final` one, and give its `decays` from end to end.

    All three are (segments, batch, E, N).
    """
    place = _place(scan, CHANNELS, STATES)
    rates = tl.load(scan.A + place.entry, place.has_entry, 0.0).to(tl.float32) * LOG2_E
    state, elapsed = _load_state(initial, place.segment, scan, place), tl.zeros((CHANNELS, STEPS), tl.float32)
    first, stop = _chunks(scan, place, STEPS)
    for chunk in range(first, stop):
        row, is_real = _rows(scan, place, chunk, REVERSE, STEPS)
        has_channel, has_state = is_real & (place.e < scan.width), is_real & (place.n < scan.state_size)
        u, delta = _load(scan.u, row, place.e, has_channel), _delta(scan, row, place, has_channel, SOFTPLUS)[0]
        elapsed += delta
        deltas, writes = _by_channel(delta, STATES), _by_channel(delta * u, STATES)
        keys = _by_state(_load(scan.B, row, place.n, has_state), CHANNELS)
        queries = _by_state(_load(scan.C, row, place.n, has_state), CHANNELS)
        _store_state(checkpoints, state, chunk, scan, place)
        reads: tl.tuple = ()
        for t in tl.static_range(STEPS):
            decayed = tl.exp2(deltas[t] * rates) * state
            state = decayed + writes[t] * keys[t]
            reads += (tl.sum((decayed if REVERSE else state) * queries[t], 1),)
        if y is not None:
            out = _with_skip(_join(reads), u, scan, place)
            if scan.z.data is not None:
                z = _load(scan.z, row, place.e, has_channel)
                out *= z * tl.sigmoid(z)
            tl.store(y + row * scan.width + place.e, out, has_channel)
    _store_state(final, state, place.segment, scan, place)
    _store_state(decays, tl.exp2(tl.sum(elapsed, 1, keep_dims=True) * rates), place.segment, scan, place)


@triton.jit
def backward(
    scan: Scan,
    checkpoints: tl.tensor,
    dy: Rows,
    dfinal: tl.tensor | None,
    dinitial: tl.tensor,
    du: tl.tensor | None,
    ddelta: tl.tensor | None,
    dz: tl.tensor | None,
    dA: tl.tensor | None,
    dB: tl.tensor | None,
    dC: tl.tensor | None,
    dD: tl.tensor | None,
    SOFTPLUS: tl.constexpr,
    REVERSE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Walk each segment backwards, from the gradient of its final state to that of its initial one.

    `dA` and `dD` have a part for each segment and sample, and `dB` and `dC` as `_store_part` says.
    Without `du` it gives only `dinitial`, and the compiler drops the rest.
    """
    place = _place(scan, CHANNELS, STATES)
    A = tl.load(scan.A + place.entry, place.has_entry, 0.0).to(tl.float32)
    dstate = _load_state(dfinal, place.segment, scan, place)
    dA_sum, dD_sum = tl.zeros((CHANNELS, STATES), tl.float32), tl.zeros((CHANNELS, STEPS), tl.float32)
    first, stop = _chunks(scan, place, STEPS)
    for back in range(stop - first):
        row, is_real = _rows(scan, place, stop - 1 - back, REVERSE, STEPS)
        has_channel, has_state = is_real & (place.e < scan.width), is_real & (place.n < scan.state_size)
        u, delta = _load(scan.u, row, place.e, has_channel), _delta(scan, row, place, has_channel, SOFTPLUS)[0]
        dread = _load(dy, row, place.e, has_channel)
        if scan.z.data is not None:
            z = _load(scan.z, row, place.e, has_channel)
            sigmoid = tl.sigmoid(z)
            dgate, dread = dread * sigmoid * (1 + z * (1 - sigmoid)), dread * z * sigmoid
        deltas, writes, dreads = _by_channel(delta, STATES), _by_channel(delta * u, STATES), _by_channel(dread, STATES)
        keys = _by_state(_load(scan.B, row, place.n, has_state), CHANNELS)
        queries = _by_state(_load(scan.C, row, place.n, has_state), CHANNELS)

        state = _load_state(checkpoints, stop - 1 - back, scan, place)
        decayed, reads, dqueries = (), (), ()
        for t in tl.static_range(STEPS):
            decayed += (tl.exp2(deltas[t] * LOG2_E * A) * state,)
            state = decayed[t] + writes[t] * keys[t]
            seen = decayed[t] if REVERSE else state
            reads += (tl.sum(seen * queries[t], 1),)
            dqueries += (tl.sum(seen * dreads[t], 0),)
        at = row * scan.width + place.e
        if du is not None:
            dD_sum += dread * u
            _store_part(dC, _join(dqueries), row, has_state, scan, place, STATES)
            if dz is not None:
                tl.store(dz + at, dgate * _with_skip(_join(reads), u, scan, place), has_channel)

        # Inputs are loaded again, since holding them through both sweeps takes more registers than there are.
        keys = _by_state(_load(scan.B, row, place.n, has_state), CHANNELS)
        queries = _by_state(_load(scan.C, row, place.n, has_state), CHANNELS)
        dkeys, dwrites, ddeltas = (), (), ()
        for t in tl.static_range(STEPS - 1, -1, -1):
            ddecayed = dstate + queries[t] * dreads[t]
            dwritten = dstate if REVERSE else ddecayed
            dlog_decay = ddecayed * decayed[t]
            dkeys = (tl.sum(dwritten * writes[t], 0),) + dkeys
            dwrites = (tl.sum(dwritten * keys[t], 1),) + dwrites
            ddeltas = (tl.sum(dlog_decay * A, 1),) + ddeltas
            dA_sum += dlog_decay * deltas[t]
            # The decay is computed again, in another order, or the compiler would keep it and run out of registers.
            dstate = ddecayed * tl.exp2(deltas[t] * A * LOG2_E)
        if du is not None:
            dwrite, u = _join(dwrites), _load(scan.u, row, place.e, has_channel)
            delta, slope = _delta(scan, row, place, has_channel, SOFTPLUS)
            tl.store(du + at, _with_skip(dwrite * delta, dread, scan, place), has_channel)
            tl.store(ddelta + at, (dwrite * u + _join(ddeltas)) * slope, has_channel)
            _store_part(dB, _join(dkeys), row, has_state, scan, place, STATES)

    _store_state(dinitial, dstate, place.segment, scan, place)
    _store_state(dA, dA_sum, place.segment, scan, place)
    if dD is not None:
        at_channel = (place.segment * scan.batch + place.sample) * scan.width + place.e
        tl.store(dD + at_channel, tl.sum(dD_sum, 1, keep_dims=True), place.e < scan.width)


@triton.jit
def _place(scan: Scan, CHANNELS: tl.constexpr, STATES: tl.constexpr) -> Place:
    program, blocks = tl.program_id(0), (scan.width + CHANNELS - 1) // CHANNELS
    block, sample, segment = program % blocks, program // blocks % scan.batch, program // blocks // scan.batch
    e, n = block * CHANNELS + tl.arange(0, CHANNELS)[:, None], tl.arange(0, STATES)
    entry, has_entry = e * scan.state_size + n[None, :], (e < scan.width) & (n[None, :] < scan.state_size)
    return Place(sample.to(tl.int64), segment, block, e, n[:, None], entry, has_entry)


@triton.jit
def _chunks(scan: Scan, place: Place, STEPS: tl.constexpr) -> tl.tuple:
    first = place.segment * scan.chunks
    return first, tl.minimum(first + scan.chunks, (scan.length + STEPS - 1) // STEPS)


@triton.jit
def _rows(scan: Scan, place: Place, chunk: tl.tensor, REVERSE: tl.constexpr, STEPS: tl.constexpr) -> tl.tuple:
    """Return a chunk's rows, (1, STEPS), in the order of the scan, and which of them exist."""
    t = chunk * STEPS + tl.arange(0, STEPS)[None, :]
    return place.sample * scan.length + (scan.length - 1 - t if REVERSE else t), t < scan.length


@triton.jit
def _load(x: Rows, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x.data + row * x.stride + column, inside, 0.0).to(tl.float32)


@triton.jit
def _delta(scan: Scan, row: tl.tensor, place: Place, inside: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tuple:
    """Return the step size, and its derivative by the input.

    The step is 0 past the end, which leaves the state as it is.
    """
    delta, slope = _load(scan.delta, row, place.e, inside), 1.0
    if SOFTPLUS:
        small = tl.exp(-tl.abs(delta))
        # log(1 + small) loses the steps near 0.001 that Mamba starts with, so those take the series.
        series = small * (1 + small * (-1 / 2 + small * (1 / 3 + small * (-1 / 4 + small / 5))))
        slope = tl.where(delta > 0, 1.0, small) / (1 + small)
        delta = tl.where(
            inside, tl.where(delta < 0, 0.0, delta) + tl.where(small < 1 / 16, series, tl.log(1 + small)), 0.0
        )
    return delta, slope


@triton.jit
def _with_skip(tile: tl.tensor, skipped: tl.tensor, scan: Scan, place: Place) -> tl.tensor:
    if scan.D is not None:
        tile += tl.load(scan.D + place.e, place.e < scan.width, 0.0).to(tl.float32) * skipped
    return tile


@triton.jit
def _load_state(states: tl.tensor | None, number: tl.tensor, scan: Scan, place: Place) -> tl.tensor:
    if states is None:
        state = tl.zeros(place.entry.shape, tl.float32)
    else:
        state = tl.load(states + _state_start(number, scan, place) + place.entry, place.has_entry, 0.0)
    return state


@triton.jit
def _store_state(states: tl.tensor | None, state: tl.tensor, number: tl.tensor, scan: Scan, place: Place) -> None:
    if states is not None:
        tl.store(states + _state_start(number, scan, place) + place.entry, state, place.has_entry)


@triton.jit
def _store_part(
    parts: tl.tensor, tile: tl.tensor, row: tl.tensor, inside: tl.tensor, scan: Scan, place: Place, STATES: tl.constexpr
) -> None:
    """Store this block of channels' part of the gradient of `B` or `C`.

    The parts' memory grows as the square of the state size, so with large states all blocks add to one part.
    """
    if STATES <= MAX_STATES_IN_PARTS:
        row += place.block.to(tl.int64) * scan.batch * scan.length
        tl.store(parts + row * scan.state_size + place.n, tile, inside)
    else:
        tl.atomic_add(parts + row * scan.state_size + place.n, tile, inside, sem="relaxed")


@triton.jit
def _state_start(number: tl.tensor, scan: Scan, place: Place) -> tl.tensor:
    return (tl.cast(number, tl.int64) * scan.batch + place.sample) * scan.width * scan.state_size


@triton.jit
def _by_channel(tile: tl.tensor, STATES: tl.constexpr) -> tl.tuple:
    """Split a (CHANNELS, STEPS) tile into a (CHANNELS, STATES) tile for each step."""
    return _split(tl.broadcast_to(tile[:, None, :], (tile.shape[0], STATES, tile.shape[1])))


@triton.jit
def _by_state(tile: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Split a (STATES, STEPS) tile into a (CHANNELS, STATES) tile for each step."""
    return _split(tl.broadcast_to(tile[None, :, :], (CHANNELS, tile.shape[0], tile.shape[1])))


@triton.jit
def _split(steps: tl.tensor) -> tl.tuple:
    """Return the slices along the last of three axes."""
    if steps.shape[2] == 2:
        in_order = tl.split(steps)
    else:
        even, odd = tl.split(tl.reshape(steps, (steps.shape[0], steps.shape[1], steps.shape[2] // 2, 2)))
        evens, odds, in_order = _split(even), _split(odd), ()
        for t in tl.static_range(len(evens)):
            in_order += (evens[t], odds[t])
    return in_order


@triton.jit
def _join(columns: tl.tuple) -> tl.tensor:
    """Stack vectors as the columns of a tile."""
    if len(columns) == 2:
        tile = tl.join(columns[0], columns[1])
    else:
        evens, odds = (), ()
        for t in tl.static_range(0, len(columns), 2):
            evens, odds = evens + (columns[t],), odds + (columns[t + 1],)
        tile = tl.reshape(tl.join(_join(evens), _join(odds)), (columns[0].shape[0], len(columns)))
    return tile
