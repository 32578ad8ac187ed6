"""Advance a recurrence by one chunk.

A single token with a small state takes a few torch ops, and anything else takes the scan.
"""

import torch
from torch import Tensor

from ess.operators import DeltaRule, Modal, Recurrence, SelectiveScan, StateSpace
from zoo.mixers.decoding.state import Chunk, constant
from zoo.mixers.execute import scan
from zoo.ops import fft_conv
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.modes import modal_sums, modal_taps
from zoo.ops.precision import is_autocast, upcast

MAX_SMALL_STATE = 2**15  # numbers. Above it, the fused scan's one pass over the state pays for its launch


def advance_state(op: StateSpace, values: Tensor, state: Tensor | None, backend: BackendName) -> tuple[Tensor, Tensor]:
    is_small = state is not None and values.shape[2] == 1 and op.mask is None and state.numel() <= MAX_SMALL_STATE
    if state is None or not is_small or values.dtype != state.dtype or is_autocast(values.device):
        return scan(op, values, state, backend)
    if type(op) is SelectiveScan:  # its state is (B, E, N), and its channels share the key and the query
        values = values.squeeze(3)
        state = torch.addcmul((op.step * values) * op.key.squeeze(2), (op.step * op.log_decay.squeeze(2)).exp_(), state)
        y, values = torch.bmm(state, op.query.squeeze(2).mT).unsqueeze(3), values.unsqueeze(3)
    elif type(op) is Recurrence:
        step = None if op.step is None else op.step.unsqueeze(3)
        log_decay, written = (op.log_decay, values) if step is None else (op.log_decay * step, values * step)
        state = (log_decay.exp().mT * state).addcmul_(op.key.mT, written)
        y = op.query @ state
    elif type(op) is DeltaRule:
        state = op.log_decay.exp().mT * state
        error = op.beta.unsqueeze(3) * (values - op.key @ state)
        state = (torch.addcmul if error.requires_grad else Tensor.addcmul_)(state, op.key.mT, error)
        y = op.query @ state
    else:
        return scan(op, values, state, backend)
    return y if op.skip is None else torch.addcmul(y, op.skip.view(-1, 1, 1), values), state


def advance_modes(
    op: Modal, u: Tensor, state: Tensor | None, chunk: Chunk, backend: BackendName
) -> tuple[Tensor, Tensor]:
    """Advance by `u`, (B, G, n). The state is (B, G, M), complex: each mode's sum over the past inputs."""
    u = upcast(u)
    if state is not None and u.shape[2] == 1:
        growth, readout, first_tap = constant(chunk, "modes", lambda: _for_a_token(op))
        y = torch.addcmul((torch.view_as_real(state).flatten(2) * readout).sum(2, keepdim=True), first_tap, u)
        return y, torch.addcmul(state, growth, state).add_(u)
    rates, residues = (torch.view_as_complex(tensor) for tensor in (op.rates, op.residues))  # (1, G, M)
    y, written = fft_conv(u, op.weights, backend=backend), modal_sums(rates, u)
    if state is None:
        return y, written
    from_the_past = modal_taps(rates, residues * rates.exp() * state, u.shape[2])
    return y + from_the_past, (rates * u.shape[2]).exp() * state + written


def _for_a_token(op: Modal) -> tuple[Tensor, Tensor, Tensor]:
    """Return `exp(rate) − 1`, whose rounding does not add up over a slow mode, the readout of a state, and lag 0."""
    rates, residues = (torch.view_as_complex(tensor) for tensor in (op.rates, op.residues))
    readout = torch.view_as_real((2 * residues * rates.exp()).conj_physical()).flatten(2)
    return rates.expm1(), readout, op.weights[..., :1].clone()
