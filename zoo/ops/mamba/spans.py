"""Compute Mamba's scan on any device, many positions at once.

Time is cut into spans. Only the state before each span is kept; the backward pass rebuilds the rest.
The states of one span, (batch, T, N, E), are worked on at once, and only the carry goes step by step.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.ops.carry import carry_

CPU_TILE_STATES, ACCELERATOR_TILE_STATES = 2**20, 2**26
MIN_SPAN = 16  # at the usual state size, the checkpoints then weigh as much as the input


def forward(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output, and the states before each span and after the last: (spans + 1, batch, N, E)."""
    rates, scratch, y = A.T.contiguous(), _Scratch(u, A.shape[1], 2), torch.empty_like(u)
    checkpoints = u.new_empty(math.ceil(u.shape[1] / _tile_shape(u, len(rates))[1]) + 1, len(u), *rates.shape)
    checkpoints[0] = 0 if state is None else state.mT
    for span, samples, tile in _tiles(u, len(rates)):
        written = delta[tile] * u[tile]
        decay, states = scratch.like(written)
        _fill_states(decay, states, checkpoints[span, samples], written, delta[tile], rates, B[tile])
        y[tile] = _weigh(C[tile], states)
        checkpoints[span + 1, samples] = states[:, -1]
    return y, checkpoints


def backward(
    dy: Tensor, dfinal: Tensor, checkpoints: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, ...]:
    du, ddelta, dB, dC = (torch.empty_like(tensor) for tensor in (u, delta, B, C))
    rates, scratch = A.T.contiguous(), _Scratch(u, A.shape[1], 3)
    drates = torch.zeros_like(rates)
    from_later = dfinal.mT.clone(memory_format=torch.contiguous_format)  # what later spans send to a span's last state
    for span, samples, tile in reversed(list(_tiles(u, len(rates)))):
        before, written = checkpoints[span, samples], delta[tile] * u[tile]
        decay, states, dstates = scratch.like(written)
        _fill_states(decay, states, before, written, delta[tile], rates, B[tile])
        dC[tile] = _weigh(dy[tile], states.mT)

        torch.mul(C[tile][..., None], dy[tile][:, :, None], out=dstates)
        dstates[:, -1] += from_later[samples]
        carry_(dstates.transpose(0, 1), decay.transpose(0, 1)[1:], reverse=True)
        dB[tile] = _weigh(written, dstates.mT)
        dwritten = _weigh(B[tile], dstates)
        torch.mul(dwritten, delta[tile], out=du[tile])

        dlog_decay = dstates.mul_(decay)
        from_later[samples] = dlog_decay[:, 0]
        dlog_decay[:, 0] *= before
        dlog_decay[:, 1:] *= states[:, :-1]
        through_decay = torch.mul(dlog_decay, rates, out=decay).sum(2)
        torch.addcmul(through_decay, dwritten, u[tile], out=ddelta[tile])
        drates += dlog_decay.mul_(delta[tile][:, :, None]).sum(1).sum(0)
    return du, ddelta, drates.T, dB, dC, from_later.mT


def _fill_states(
    decay: Tensor, states: Tensor, before: Tensor, written: Tensor, delta: Tensor, rates: Tensor, B: Tensor
) -> None:
    torch.mul(delta[:, :, None], rates / math.log(2), out=decay).exp2_()  # up to twice as fast as exp_
    torch.mul(B[..., None], written[:, :, None], out=states)
    states[:, 0].addcmul_(decay[:, 0], before)
    carry_(states.transpose(0, 1), decay.transpose(0, 1)[1:])


def _weigh(weights: Tensor, rows: Tensor) -> Tensor:
    """Sum `rows` with `weights`: (batch, T, i) and (batch, T, i, j) -> (batch, T, j)."""
    return (weights.contiguous()[:, :, None] @ rows).squeeze(2)


def _tile_shape(u: Tensor, state_size: int) -> tuple[int, int]:
    """Return how many samples and steps a tile has. The whole batch goes together if the shortest span allows."""
    batch, length, width = u.shape
    tokens = (CPU_TILE_STATES if u.device.type == "cpu" else ACCELERATOR_TILE_STATES) // (state_size * width)
    steps = min(max(tokens // batch, MIN_SPAN), length)
    return min(max(tokens // steps, 1), batch), steps


def _tiles(u: Tensor, state_size: int) -> Iterator[tuple[int, slice, tuple[slice, slice]]]:
    count, steps = _tile_shape(u, state_size)
    for first in range(0, len(u), count):
        samples = slice(first, first + count)
        for span, start in enumerate(range(0, u.shape[1], steps)):
            yield span, samples, (samples, slice(start, start + steps))


class _Scratch:
    """A _Scratch holds buffers of states that every tile reuses, since fresh memory costs page faults."""

    def __init__(self, u: Tensor, state_size: int, count: int) -> None:
        self.state_size = state_size
        self.buffers = u.new_empty(count, math.prod(_tile_shape(u, state_size)) * state_size * u.shape[2])

    def like(self, tile: Tensor) -> list[Tensor]:
        samples, steps, width = tile.shape
        return [row[: tile.numel() * self.state_size].view(samples, steps, -1, width) for row in self.buffers]
