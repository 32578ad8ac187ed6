"""Define the Triton kernels of the short convolution.

Each row of a tile walks down its own run of positions, and keeps its last inputs in registers.
A program owns a block of channels in one stream. With THEN = "gates" there are three streams. The inner gate and the
values are partners: their product is the output, so each one's gradient needs the other's convolution.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from zoo.ops.launching import Rows
from zoo.ops.shortconv.reference import NORM_EPS

EPS = tl.constexpr(NORM_EPS)


class Conv(NamedTuple):
    x: Rows
    mask: Tensor | None  # (B, L)
    weight: Tensor  # (channels, TAPS)
    bias: Tensor
    gain: Tensor | None
    batch: int
    length: int
    width: int  # of one stream
    steps: int  # in a run
    past: int


class Tile(NamedTuple):
    start: tl.tensor  # the row of each run's sample at position 0, (RUNS, 1)
    first: tl.tensor  # the run's first position. It is beyond the end for the runs that pad the last tile
    d: tl.tensor  # the channel in a stream, (1, CHANNELS)


@triton.jit
def forward(
    conv: Conv,
    shift: tl.tensor | None,
    add: tl.tensor | None,
    y: tl.tensor,
    post: tl.tensor | None,
    values: tl.tensor | None,
    THEN: tl.constexpr,
    ABS: tl.constexpr,
    POST_GATE: tl.constexpr,
    TAPS: tl.constexpr,
    RUNS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write the outputs. With gates, a program makes either `post`, or `y` and the copy of the `values`."""
    job, _, tile = _place(conv, 2 if THEN == "gates" else 1, RUNS, CHANNELS)
    own, partner, has_partner = tile.d, tile.d + (1 - POST_GATE) * conv.width, job == 1
    if THEN == "gates":
        own += tl.where(has_partner, 2, POST_GATE) * conv.width
        if job == 0:
            y = post
        partner_taps = _taps(conv, tile, partner, TAPS)
        partner_inputs = _first_inputs(conv, tile, tile.first - conv.past, partner, has_partner, TAPS)
    if THEN == "norm":
        gain, offset = _per_channel(conv.gain, conv, tile), _per_channel(shift, conv, tile)
    taps, inputs = _taps(conv, tile, own, TAPS), _first_inputs(conv, tile, tile.first - conv.past, own, True, TAPS)

    for step in tl.range(conv.steps, num_stages=STAGES):
        t = tile.first + step
        newest = t - conv.past + (TAPS - 1)
        inputs = _shifted(inputs, _input(conv, tile, newest, own, True))
        h, at, inside = _convolve(taps, inputs, ABS), (tile.start + t) * conv.width + tile.d, _inside(conv, tile, t)
        if THEN == "gates":
            partner_inputs = _shifted(partner_inputs, _input(conv, tile, newest, partner, has_partner))
            h = _masked(h * tl.where(has_partner, _convolve(partner_taps, partner_inputs, ABS), 1.0), conv, tile, t)
            if values is not None:
                tl.store(values + at, inputs[TAPS - 1], inside & has_partner)
        if THEN == "silu":
            h *= tl.sigmoid(h)
        if THEN == "norm":
            h = _normalise(h, conv, tile)[0] * gain + offset
            if add is not None:
                h += tl.load(add + t.to(tl.int64) * conv.width + tile.d, inside, 0.0)
            h = _masked(h, conv, tile, t)
        tl.store(y + at, h, inside)


@triton.jit
def backward(
    conv: Conv,
    dy: tl.tensor,
    dpost: tl.tensor | None,
    dvalues: tl.tensor | None,
    dx: tl.tensor,
    sums: tl.tensor,
    THEN: tl.constexpr,
    ABS: tl.constexpr,
    POST_GATE: tl.constexpr,
    TAPS: tl.constexpr,
    RUNS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write `dx`, and in `sums`, (tiles, ·, channels), each tile's part of the parameters' gradients."""
    STREAMS: tl.constexpr = 3 if THEN == "gates" else 1
    stream, number, tile = _place(conv, STREAMS, RUNS, CHANNELS)
    own, has_partner = tile.d + stream * conv.width, stream != POST_GATE
    partner = tile.d + tl.where(stream == 2, 1 - POST_GATE, 2) * conv.width
    # The gradient of an input is whole once the last output that read it has been visited.
    earliest = tile.first + conv.past - (TAPS - 1)
    if THEN == "gates":
        if stream == POST_GATE:
            dy = dpost
        partner_taps = _taps(conv, tile, partner, TAPS)
        partner_inputs = _first_inputs(conv, tile, earliest - conv.past, partner, has_partner, TAPS)
    if THEN == "norm":
        gain = _per_channel(conv.gain, conv, tile)
    taps, inputs = _taps(conv, tile, own, TAPS), _first_inputs(conv, tile, earliest - conv.past, own, True, TAPS)
    zero = tl.zeros((RUNS, CHANNELS), tl.float32)
    dinputs, dtaps, dbias, dgain, dshift = _repeat(zero, TAPS), _repeat(zero, TAPS), zero, zero, zero

    for step in tl.range(conv.steps + (TAPS - 1), num_stages=STAGES):
        t = earliest + step
        oldest, is_own = t - conv.past, (t >= tile.first) & (t < tile.first + conv.steps)
        inputs = _shifted(inputs, _input(conv, tile, oldest + (TAPS - 1), own, True))
        dh = tl.load(dy + (tile.start + t) * conv.width + tile.d, _inside(conv, tile, t), 0.0).to(tl.float32)
        if THEN == "gates":
            partner_inputs = _shifted(partner_inputs, _input(conv, tile, oldest + (TAPS - 1), partner, has_partner))
            dh = _masked(dh, conv, tile, t) * tl.where(has_partner, _convolve(partner_taps, partner_inputs, ABS), 1.0)
        if THEN == "silu":
            h = _convolve(taps, inputs, ABS)
            sigmoid = tl.sigmoid(h)
            dh *= sigmoid * (1 + h * (1 - sigmoid))
        if THEN == "norm":
            dh = _masked(dh, conv, tile, t)
            normed, scale = _normalise(_convolve(taps, inputs, ABS), conv, tile)
            dgain, dshift = dgain + tl.where(is_own, dh * normed, 0.0), dshift + tl.where(is_own, dh, 0.0)
            dh *= gain
            dh = (dh - _mean(dh, conv) - normed * _mean(dh * normed, conv)) * scale
        own_dh = tl.where(is_own, dh, 0.0)
        dbias += own_dh
        dtaps = _add_products(dtaps, inputs, own_dh, ABS)
        dinputs = _add_products(_shifted(dinputs, zero), taps, dh, False)

        grad, is_whole = dinputs[0], _inside(conv, tile, oldest) & (step >= TAPS - 1)
        if ABS:
            grad = tl.where(inputs[0] > 0, grad, tl.where(inputs[0] < 0, -grad, 0.0))
        if dvalues is not None:
            grad += tl.load(dvalues + (tile.start + oldest) * conv.width + tile.d, is_whole & (stream == 2), 0.0)
        tl.store(dx + (tile.start + oldest) * (STREAMS * conv.width) + own, _masked(grad, conv, tile, oldest), is_whole)

    totals = dtaps + ((dbias, dgain, dshift) if THEN == "norm" else (dbias,))
    for k in tl.static_range(len(totals)):
        at = (number.to(tl.int64) * len(totals) + k) * (STREAMS * conv.width) + own
        tl.store(sums + at, tl.sum(totals[k], 0, keep_dims=True), tile.d < conv.width)


@triton.jit
def _place(conv: Conv, JOBS: tl.constexpr, RUNS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return this program's job, and the number and place of its tile.

    A tile's jobs run together, and share the cache.
    """
    program, blocks = tl.program_id(0), (conv.width + CHANNELS - 1) // CHANNELS
    number, runs = program // JOBS // blocks, (conv.length + conv.steps - 1) // conv.steps
    run = number * RUNS + tl.arange(0, RUNS)[:, None]
    first = tl.where(run // runs < conv.batch, run % runs * conv.steps, 2**30)
    d = program // JOBS % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return program % JOBS, number, Tile((run // runs).to(tl.int64) * conv.length, first, d)


@triton.jit
def _inside(conv: Conv, tile: Tile, t: tl.tensor) -> tl.tensor:
    return (t >= 0) & (t < conv.length) & (tile.d < conv.width)


@triton.jit
def _masked(row: tl.tensor, conv: Conv, tile: Tile, t: tl.tensor) -> tl.tensor:
    if conv.mask is not None:
        row = tl.where(tl.load(conv.mask + tile.start + t, (t >= 0) & (t < conv.length), 0) != 0, row, 0.0)
    return row


@triton.jit
def _input(conv: Conv, tile: Tile, t: tl.tensor, channel: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    row = tl.load(conv.x.data + (tile.start + t) * conv.x.stride + channel, _inside(conv, tile, t) & wanted, 0.0)
    return _masked(row.to(tl.float32), conv, tile, t)


@triton.jit
def _first_inputs(
    conv: Conv, tile: Tile, oldest: tl.tensor, channel: tl.tensor, wanted: tl.tensor, TAPS: tl.constexpr
) -> tl.tuple:
    """Load the inputs as they stand one step before the first. The one that is about to drop out is not read."""
    inputs = (tl.zeros((oldest.shape[0], channel.shape[1]), tl.float32),)
    for k in tl.static_range(TAPS - 1):
        inputs += (_input(conv, tile, oldest + k, channel, wanted),)
    return inputs


@triton.jit
def _per_channel(parameter: tl.tensor, conv: Conv, tile: Tile) -> tl.tensor:
    return tl.load(parameter + tile.d, tile.d < conv.width, 0.0).to(tl.float32)


@triton.jit
def _taps(conv: Conv, tile: Tile, channel: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """Load the weight of each tap, and then the bias."""
    taps: tl.tuple = ()
    for k in tl.static_range(TAPS):
        taps += (tl.load(conv.weight + channel * TAPS + k, tile.d < conv.width, 0.0).to(tl.float32),)
    return taps + (tl.load(conv.bias + channel, tile.d < conv.width, 0.0).to(tl.float32),)


@triton.jit
def _convolve(taps: tl.tuple, inputs: tl.tuple, ABS: tl.constexpr) -> tl.tensor:
    total = taps[len(inputs)]
    for k in tl.static_range(len(inputs)):
        total += taps[k] * (tl.abs(inputs[k]) if ABS else inputs[k])
    return total


@triton.jit
def _add_products(totals: tl.tuple, factors: tl.tuple, row: tl.tensor, ABS: tl.constexpr) -> tl.tuple:
    results: tl.tuple = ()
    for k in tl.static_range(len(totals)):
        results += (totals[k] + row * (tl.abs(factors[k]) if ABS else factors[k]),)
    return results


@triton.jit
def _shifted(rows: tl.tuple, newest: tl.tensor) -> tl.tuple:
    later: tl.tuple = ()
    for k in tl.static_range(1, len(rows)):
        later += (rows[k] + 0.0,)  # Triton does not prefetch in a loop that hands a value on untouched
    return later + (newest,)


@triton.jit
def _repeat(row: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    rows: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        rows += (row,)
    return rows


@triton.jit
def _mean(row: tl.tensor, conv: Conv) -> tl.tensor:
    return tl.sum(row, 1, keep_dims=True) / conv.width


@triton.jit
def _normalise(h: tl.tensor, conv: Conv, tile: Tile) -> tl.tuple:
    """Normalise `h` over its channels, and return the result and the factor that scaled it.

    `h` is zero in the channels that pad the tile, and stays so.
    """
    centred = tl.where(tile.d < conv.width, h - _mean(h, conv), 0.0)
    scale = tl.rsqrt(_mean(centred * centred, conv) + EPS)
    return centred * scale, scale
