"""Compute Mamba's scan step by step, so that the states stay in a CPU's cache.

This suits calls in which one position already holds many states.
It keeps the state before every SPAN positions, and the backward pass rebuilds the rest. States are (batch, N, E).
"""

import math

import torch
from torch import Tensor

SPAN = 16  # at the usual state size, the checkpoints then weigh as much as the input
MAX_STATES = 2**17  # in a step. A larger batch goes through in parts


def forward(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output, and the states before each span and after the last: (spans + 1, batch, N, E)."""
    rates, y = A.T.contiguous() / math.log(2), torch.empty_like(u)  # exp2 is up to twice as fast as exp
    checkpoints = u.new_empty(math.ceil(u.shape[1] / SPAN) + 1, len(u), *rates.shape)
    checkpoints[-1] = 0 if state is None else state.mT
    for part in _parts(u, A):
        state, decay = checkpoints[-1, part], torch.empty_like(checkpoints[0, part])
        outputs = u.new_empty(u[part].transpose(0, 1).shape)
        deltas, writes, queries = (_rows(_time_first(x)) for x in (delta[part], delta[part] * u[part], C[part]))
        keys = _columns(_time_first(B[part]))
        for t, output in enumerate(_rows(outputs)):
            if t % SPAN == 0:
                checkpoints[t // SPAN, part] = state
            state.mul_(torch.mul(deltas[t], rates, out=decay).exp2_()).addcmul_(keys[t], writes[t])
            torch.bmm(queries[t], state, out=output)
        y[part] = outputs.transpose(0, 1)
    return y, checkpoints


def backward(
    dy: Tensor, dfinal: Tensor, checkpoints: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, ...]:
    du, ddelta, dB, dC = (torch.empty_like(tensor) for tensor in (u, delta, B, C))
    rates, dstate = A.T.contiguous() / math.log(2), dfinal.mT.clone(memory_format=torch.contiguous_format)
    dA = torch.zeros_like(dstate)
    for part in _parts(u, A):
        inputs = (_time_first(x) for x in (dy[part], delta[part], delta[part] * u[part], B[part], C[part]))
        grads = _walk_back(dstate[part], dA[part], checkpoints[:-1, part], rates, *inputs)
        dwritten, through_decay, dB[part], dC[part] = (grad.transpose(0, 1) for grad in grads)
        torch.mul(dwritten, delta[part], out=du[part])
        torch.addcmul(through_decay.mul_(math.log(2)), dwritten, u[part], out=ddelta[part])
    return du, ddelta, dA.sum(0).T, dB, dC, dstate.mT


def _walk_back(
    dstate: Tensor,
    dA: Tensor,
    checkpoints: Tensor,
    rates: Tensor,
    dy: Tensor,
    delta: Tensor,
    written: Tensor,
    B: Tensor,
    C: Tensor,
) -> list[Tensor]:
    """Return the gradients of `written`, of `delta` through the decay, of `B` and of `C`. Update `dstate` and `dA`."""
    grads = [torch.empty_like(tensor) for tensor in (written, delta, B, C)]
    dwrites, ddeltas, dkeys, dqueries = map(_rows, grads)
    dys, deltas, writes, key_rows = map(_rows, (dy, delta, written, B))
    keys, queries = _columns(B), _columns(C)
    decays, states = (dstate.new_empty(SPAN, *dstate.shape).unbind() for _ in range(2))
    for span in reversed(range(len(checkpoints))):
        positions = list(enumerate(range(len(dy))[span * SPAN : (span + 1) * SPAN]))
        before = checkpoints[span], *states
        for i, t in positions:
            torch.mul(deltas[t], rates, out=decays[i]).exp2_()
            torch.mul(decays[i], before[i], out=states[i]).addcmul_(keys[t], writes[t])
            torch.bmm(dys[t], states[i].mT, out=dqueries[t])
        for i, t in reversed(positions):
            dstate.addcmul_(queries[t], dys[t])
            torch.bmm(writes[t], dstate.mT, out=dkeys[t])
            torch.bmm(key_rows[t], dstate, out=dwrites[t])
            dlog_decay = torch.mul(dstate.mul_(decays[i]), before[i], out=decays[i])
            dA.addcmul_(dlog_decay, deltas[t])
            torch.sum(dlog_decay.mul_(rates), 1, keepdim=True, out=ddeltas[t])
    return grads


def _parts(u: Tensor, A: Tensor) -> list[slice]:
    size = math.ceil(len(u) / math.ceil(len(u) * A.numel() / MAX_STATES))
    return [slice(first, first + size) for first in range(0, len(u), size)]


def _time_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def _rows(x: Tensor) -> tuple[Tensor, ...]:
    """Split (L, batch, n) into a (batch, 1, n) tensor for each position."""
    return x[:, :, None].unbind()


def _columns(x: Tensor) -> tuple[Tensor, ...]:
    return x[..., None].unbind()
