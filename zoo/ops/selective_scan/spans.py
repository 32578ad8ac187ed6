"""Mamba's scan, in which every channel has its own decays.

Time is cut into spans. Only the state before each span is kept; the backward pass rebuilds the rest.
The states of one span, (B, T, N, E), are worked on at once, and only the carry goes step by step.
"""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from zoo.ops.carry import carry_
from zoo.ops.precision import no_autocast, working_dtype

CPU_TILE_STATES, ACCELERATOR_TILE_STATES = 2**20, 2**26
SHORTEST_SPAN = 16  # at the usual state size, the checkpoints then weigh as much as the input


def selective_scan(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """Per channel, `s_t = exp(delta_t rate) ⊙ s_{t-1} + delta_t x_t key_t` and `y_t = query_t · s_t`.

    `x`, `delta` and the result are (B, L, E); `rate` (at most 0) is (E, N); `key` and `query` are
    (B, L, N). The result has at least float32.
    """
    dtype = working_dtype(x, delta, rate, key, query)
    return _forward_op(*(tensor.to(dtype).contiguous() for tensor in (x, delta, rate, key, query)))[0]


def forward(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    y, checkpoints = _empty_outputs(x, delta, rate, key, query)
    checkpoints[0] = 0
    rate, scratch = rate.T.contiguous(), _Scratch(x, rate.shape[1], 2)
    with no_autocast(x.device):
        for span, samples, tile in _tiles(x, len(rate)):
            written = delta[tile] * x[tile]
            decay, states = scratch.like(written)
            _fill_states(decay, states, checkpoints[span, samples], written, delta[tile], rate, key[tile])
            y[tile] = _weigh(query[tile], states)
            if span + 1 < len(checkpoints):
                checkpoints[span + 1, samples] = states[:, -1]
    return y, checkpoints


def backward(
    dy: Tensor, checkpoints: Tensor, x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor
) -> list[Tensor]:
    dx, ddelta, drate, dkey, dquery = grads = _empty_grads(dy, checkpoints, x, delta, rate, key, query)
    rate, scratch = rate.T.contiguous(), _Scratch(x, rate.shape[1], 3)
    rate_sum = torch.zeros_like(rate)
    from_later = torch.zeros_like(checkpoints[0])  # what later spans send to a span's last state
    dy = dy.contiguous()
    with no_autocast(x.device):
        for span, samples, tile in reversed(list(_tiles(x, len(rate)))):
            before, written = checkpoints[span, samples], delta[tile] * x[tile]
            decay, states, dstates = scratch.like(written)
            _fill_states(decay, states, before, written, delta[tile], rate, key[tile])
            dquery[tile] = _weigh(dy[tile], states.mT)

            torch.mul(query[tile][..., None], dy[tile][:, :, None], out=dstates)
            dstates[:, -1] += from_later[samples]
            carry_(dstates.transpose(0, 1), decay.transpose(0, 1)[1:], reverse=True)
            dkey[tile] = _weigh(written, dstates.mT)
            dwritten = _weigh(key[tile], dstates)
            torch.mul(dwritten, delta[tile], out=dx[tile])

            dlog_decay = dstates.mul_(decay)
            from_later[samples] = dlog_decay[:, 0]
            dlog_decay[:, 0] *= before
            dlog_decay[:, 1:] *= states[:, :-1]
            through_decay = torch.mul(dlog_decay, rate, out=decay).sum(2)
            torch.addcmul(through_decay, dwritten, x[tile], out=ddelta[tile])
            rate_sum += dlog_decay.mul_(delta[tile][:, :, None]).sum(1).sum(0)
    drate.copy_(rate_sum.T)
    return grads


def _fill_states(
    decay: Tensor, states: Tensor, before: Tensor, written: Tensor, delta: Tensor, rate: Tensor, key: Tensor
) -> None:
    torch.mul(delta[:, :, None], rate / math.log(2), out=decay).exp2_()  # up to twice as fast as exp_
    torch.mul(key[..., None], written[:, :, None], out=states)
    states[:, 0].addcmul_(decay[:, 0], before)
    carry_(states.transpose(0, 1), decay.transpose(0, 1)[1:])


def _weigh(weights: Tensor, rows: Tensor) -> Tensor:
    """(B, T, i) and (B, T, i, j) -> (B, T, j)"""
    return (weights.contiguous()[:, :, None] @ rows).squeeze(2)


def _tile_shape(x: Tensor, state_size: int) -> tuple[int, int]:
    """Samples and steps. The whole batch goes together if the shortest span allows."""
    batch, length, width = x.shape
    tokens = (CPU_TILE_STATES if x.device.type == "cpu" else ACCELERATOR_TILE_STATES) // (state_size * width)
    steps = _clamp(tokens // batch, SHORTEST_SPAN, length)
    return _clamp(tokens // steps, 1, batch), steps


def _clamp(size: int, least: int, most: int) -> int:
    """Plain `min` and `max` would tie a compiled graph to one side of each bound."""
    return cast(int, torch.sym_min(torch.sym_max(size, least), most))


def _tiles(x: Tensor, state_size: int) -> Iterator[tuple[int, slice, tuple[slice, slice]]]:
    count, steps = _tile_shape(x, state_size)
    for first in range(0, len(x), count):
        samples = slice(first, first + count)
        for span, start in enumerate(range(0, x.shape[1], steps)):
            yield span, samples, (samples, slice(start, start + steps))


class _Scratch:
    """Buffers of states that every tile reuses, since fresh memory costs page faults."""

    def __init__(self, x: Tensor, state_size: int, count: int) -> None:
        self.state_size = state_size
        self.buffers = x.new_empty(count, math.prod(_tile_shape(x, state_size)) * state_size * x.shape[2])

    def like(self, tile: Tensor) -> list[Tensor]:
        samples, steps, width = tile.shape
        return [row[: tile.numel() * self.state_size].view(samples, steps, -1, width) for row in self.buffers]


def _empty_outputs(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    (batch, length, width), state_size = x.shape, rate.shape[1]
    steps = _tile_shape(x, state_size)[1]
    return x.new_empty(x.shape), x.new_empty((length + steps - 1) // steps, batch, state_size, width)


def _empty_grads(dy: Tensor, checkpoints: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _keep_checkpoints(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs)


_backward_op = torch.library.custom_op("zoo::selective_scan_backward", backward, mutates_args=())
_backward_op.register_fake(_empty_grads)
_forward_op = torch.library.custom_op("zoo::selective_scan", forward, mutates_args=())
_forward_op.register_fake(_empty_outputs)
_forward_op.register_autograd(
    lambda ctx, dy, _: tuple(_backward_op(dy, *ctx.saved_tensors)), setup_context=_keep_checkpoints
)
