"""Mamba's scan, in which every channel has its own decays.

Time is cut into spans. Only the state before each span is kept; the backward pass rebuilds the rest.
Inside a span the tensors are time-major, (T, B, N, E), so that a step is one contiguous row.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zoo.ops.carry import carry_
from zoo.ops.precision import no_autocast, working_dtype

CPU_SPAN, CPU_TILE_STATES = 32, 2**19
ACCELERATOR_SPAN, ACCELERATOR_TILE_STATES = 1024, 2**26


def selective_scan(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """Per channel, `s_t = exp(delta_t rate) ⊙ s_{t-1} + delta_t x_t key_t` and `y_t = query_t · s_t`.

    `x`, `delta` and the result are (B, L, E); `rate` (at most 0) is (E, N); `key` and `query` are
    (B, L, N). The result has at least float32.
    """
    dtype = working_dtype(x, delta, rate, key, query)
    return _forward_op(*(tensor.to(dtype) for tensor in (x, delta, rate, key, query)))[0]


def forward(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    y, checkpoints = _empty_outputs(x, delta, rate, key, query)
    checkpoints[0] = 0
    rate, scratch = rate.T.contiguous(), _Scratch(x, rate.shape[1], 2)
    with no_autocast(x.device):
        for span, samples, times in _tiles(x, len(rate)):
            x_t, delta_t, key_t, query_t = (_time_major(t, samples, times) for t in (x, delta, key, query))
            decay, states = scratch.like(x_t)
            _fill_states(decay, states, checkpoints[span, samples], delta_t * x_t, delta_t, rate, key_t)
            y[samples, times] = _over_state(query_t, states)
            if span + 1 < len(checkpoints):
                checkpoints[span + 1, samples] = states[-1]
    return y, checkpoints


def backward(
    dy: Tensor, checkpoints: Tensor, x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor
) -> list[Tensor]:
    dx, ddelta, drate, dkey, dquery = grads = _empty_grads(dy, checkpoints, x, delta, rate, key, query)
    rate, scratch = rate.T.contiguous(), _Scratch(x, rate.shape[1], 3)
    rate_sum = torch.zeros_like(rate)
    from_later = torch.zeros_like(checkpoints[0])  # what later spans send to a span's last state
    with no_autocast(x.device):
        for span, samples, times in reversed(list(_tiles(x, len(rate)))):
            dy_t, x_t, delta_t, key_t, query_t = (_time_major(t, samples, times) for t in (dy, x, delta, key, query))
            decay, states, dstates = scratch.like(x_t)
            before, written = checkpoints[span, samples], delta_t * x_t
            _fill_states(decay, states, before, written, delta_t, rate, key_t)
            dquery[samples, times] = _over_channels(dy_t, states)

            torch.mul(query_t[..., None], dy_t[:, :, None], out=dstates)
            dstates[-1] += from_later[samples]
            carry_(dstates, decay[1:], reverse=True)
            dkey[samples, times] = _over_channels(written, dstates)
            dwritten = _over_state(key_t, dstates)  # (B, T, E)
            torch.mul(dwritten, delta[samples, times], out=dx[samples, times])

            dlog_decay = dstates.mul_(decay)
            from_later[samples] = dlog_decay[0]
            dlog_decay[0] *= before
            dlog_decay[1:] *= states[:-1]
            through_decay = torch.mul(dlog_decay, rate, out=decay).sum(2).transpose(0, 1)
            torch.addcmul(through_decay, dwritten, x[samples, times], out=ddelta[samples, times])
            rate_sum += dlog_decay.mul_(delta_t[:, :, None]).sum((0, 1))
    drate.copy_(rate_sum.T)
    return grads


def _fill_states(
    decay: Tensor, states: Tensor, before: Tensor, written: Tensor, delta: Tensor, rate: Tensor, key: Tensor
) -> None:
    torch.mul(delta[:, :, None], rate, out=decay).exp_()
    torch.mul(key[..., None], written[:, :, None], out=states)
    states[0].addcmul_(decay[0], before)
    carry_(states, decay[1:])


def _over_state(weights: Tensor, states: Tensor) -> Tensor:
    """(T, B, N) and (T, B, N, E) -> (B, T, E)"""
    return (weights[:, :, None] @ states)[:, :, 0].transpose(0, 1)


def _over_channels(weights: Tensor, states: Tensor) -> Tensor:
    """(T, B, E) and (T, B, N, E) -> (B, T, N)"""
    return (weights[:, :, None] @ states.mT)[:, :, 0].transpose(0, 1)


def _time_major(tensor: Tensor, samples: slice, times: slice) -> Tensor:
    return tensor[samples, times].transpose(0, 1).contiguous()


def _span(x: Tensor) -> int:
    return CPU_SPAN if x.device.type == "cpu" else ACCELERATOR_SPAN


def _tile_samples(x: Tensor, state_size: int) -> int:
    budget = CPU_TILE_STATES if x.device.type == "cpu" else ACCELERATOR_TILE_STATES
    return max(1, min(len(x), budget // (min(_span(x), x.shape[1]) * state_size * x.shape[2])))


def _tiles(x: Tensor, state_size: int) -> Iterator[tuple[int, slice, slice]]:
    count = _tile_samples(x, state_size)
    for first in range(0, len(x), count):
        for span, start in enumerate(range(0, x.shape[1], _span(x))):
            yield span, slice(first, first + count), slice(start, start + _span(x))


class _Scratch:
    """Buffers of states that every tile reuses, since fresh memory costs page faults."""

    def __init__(self, x: Tensor, state_size: int, count: int) -> None:
        self.state_size = state_size
        steps = min(_span(x), x.shape[1])
        self.buffers = x.new_empty(count, steps * _tile_samples(x, state_size) * state_size * x.shape[2])

    def like(self, tile: Tensor) -> list[Tensor]:
        steps, samples, width = tile.shape
        return [row[: tile.numel() * self.state_size].view(steps, samples, -1, width) for row in self.buffers]


def _empty_outputs(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    batch, length, width = x.shape
    return x.new_empty(x.shape), x.new_empty((length + _span(x) - 1) // _span(x), batch, rate.shape[1], width)


def _empty_grads(dy: Tensor, checkpoints: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _keep_checkpoints(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs)


_forward_op = torch.library.custom_op("zoo::selective_scan", forward, mutates_args=())
_forward_op.register_fake(_empty_outputs)
_forward_op.register_autograd(
    lambda ctx, dy, _: tuple(_backward_op(dy, *ctx.saved_tensors)), setup_context=_keep_checkpoints
)
_backward_op = torch.library.custom_op("zoo::selective_scan_backward", backward, mutates_args=())
_backward_op.register_fake(_empty_grads)
