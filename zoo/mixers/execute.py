"""Compute `operator.dense() @ values` with the fast op for each kind of operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ess.operators import (
    Convolution,
    Identity,
    Operator,
    PiecewiseConvolution,
    Product,
    RaggedFilter,
    SelectiveScan,
    Softmax,
    SpectralFilter,
    StateSpace,
)
from ess.operators.ragged import spans
from ess.operators.state_space import System
from ess.operators.transitions import Diagonal, Householder
from zoo.mixers.layers.masking import left_aligned
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.attention.api import attend
from zoo.ops.delta.api import delta_rule
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.api import padded_filter
from zoo.ops.gla.api import chunk_gla
from zoo.ops.mamba.api import selective_scan
from zoo.ops.scan.api import linear_scan


def apply_operator(op: Operator, values: Tensor, backend: BackendName = "auto") -> Tensor:
    """Apply an operator to `values`, with zeros where it is masked. `values` and the result are (B, G, L, P)."""
    if op.mask is None:
        return _apply(op, values, backend)
    real = op.mask[:, None, :, None]
    return torch.where(real, _apply(op, torch.where(real, values, 0), backend), 0)


def apply_filter(op: Convolution | SpectralFilter, u: Tensor, backend: BackendName) -> Tensor:
    """Apply a convolution or a spectral filter to `u`, ignoring the operator's mask.

    `u` and the result are (B, L, G).
    """
    pre, post = op.pre_gate, op.post_gate
    if isinstance(op, Convolution):
        return fft_conv(u.mT, op.weights, mode=op.mode, pre_gate=pre, post_gate=post, backend=backend).mT
    return spectral_filter(u.mT, op.weights, transform=op.transform, pre_gate=pre, post_gate=post, backend=backend).mT


def piecewise_conv(z: Tensor, kernels: Sequence[Tensor], mask: Tensor | None, backend: BackendName) -> Tensor:
    """Convolve `z` with the kernels of a `PiecewiseConvolution`, each for its own range of positions.

    `z`, (B, L, G), is left-aligned, and the result is padded as `mask` is.
    """
    pieces, begin = [], 0
    for kernel in kernels:
        end = kernel.shape[-1]
        pieces.append(fft_conv(z[:, :end].mT, kernel, backend=backend).mT[:, begin:])
        begin = end
    return left_aligned(torch.cat(pieces, dim=1), mask, undo=True)


def scan(op: StateSpace, values: Tensor, state: Tensor | None, backend: BackendName) -> tuple[Tensor, Tensor]:
    """Run a recurrence from `state`, and return its output and its final state."""
    if isinstance(op, SelectiveScan):
        A, B, C, D = op.log_decay[0, :, 0], op.key[:, 0], op.query[:, 0], None if op.skip is None else op.skip[0]
        u, delta = values.squeeze(-1).mT, op.step.mT
        y, state = selective_scan(u, delta, A, B, C, D, causal=op.causal, initial_state=state, backend=backend)
        return y.mT[..., None], state
    system, options = op.system(), {"min_g": op.min_log_decay, "backend": backend}
    y, state = _scan_one_way(system, values, state, False, options)
    later = None if op.causal else _scan_one_way(system, values, None, True, options)[0]
    return op.combine(y, later, system, values), state


def _scan_one_way(
    system: System, values: Tensor, state: Tensor | None, reverse: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    read, write, A = system
    if isinstance(A, Diagonal) and not any(tensor.is_complex() for tensor in (read, write, A.log_decay, values)):
        if write.shape[3] == values.shape[3] == 1:  # the channels of GLA's scan would be empty
            x, g = (tensor.squeeze(3).mT for tensor in torch.broadcast_tensors(write * values, A.log_decay))
            first = None if state is None else state.flatten(1)
            states, last = linear_scan(x, g, first, reverse=reverse, backend=options["backend"])
            return read * states.mT[..., None], last[..., None, None]
        return chunk_gla(read, write, values, A.log_decay, initial_state=state, reverse=reverse, **options)
    if isinstance(A, Householder):
        return delta_rule(read, A.key, values, A.beta, A.log_decay, initial_state=state, reverse=reverse, **options)
    if not reverse:
        return system.scan(values, state)
    y, state = system.flipped().scan(values.flip(2), state)
    return y.flip(2), state


def _apply(op: Operator, values: Tensor, backend: BackendName) -> Tensor:
    if isinstance(op, Convolution | SpectralFilter):
        groups, width = values.shape[1::2]
        if width == 1 and op.weights.shape[1] == groups:
            return apply_filter(op, values.squeeze(-1).mT, backend).mT[..., None]
        op = op.map(lambda tensor: tensor.expand(-1, groups, -1).repeat_interleave(width, dim=1))  # one for a channel
        return apply_filter(op, values.transpose(1, 2).flatten(2), backend).unflatten(2, (groups, -1)).transpose(1, 2)
    if isinstance(op, RaggedFilter):
        return _apply_ragged(op, values.squeeze(-1), backend)[..., None]
    if isinstance(op, PiecewiseConvolution):
        z = left_aligned((op.pre_gate * values.squeeze(-1)).mT, op.mask)
        return (op.post_gate * piecewise_conv(z, op.kernels(), op.mask, backend).mT)[..., None]
    if isinstance(op, StateSpace):
        return scan(op, values, None, backend)[0]
    if isinstance(op, Softmax):
        return attend(op.query, op.key, values, causal=op.causal, window=op.window, mask=op.mask, backend=backend)
    if isinstance(op, Product):
        for factor in op.factors:
            values = apply_operator(factor, values, backend)
        return values
    return values if isinstance(op, Identity) else op.dense() @ values


def _apply_ragged(op: RaggedFilter, u: Tensor, backend: BackendName) -> Tensor:
    """Filter each sample of a padded batch at its own length. `u` and the result are (B, G, L)."""
    assert op.mask is not None
    bounds, gates = torch.stack(spans(op.mask), dim=1), {"pre_gate": op.pre_gate, "post_gate": op.post_gate}
    return padded_filter(u, op.weights, bounds, transform=op.transform, **gates, backend=backend)
