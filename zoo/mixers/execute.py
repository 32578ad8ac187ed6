"""`operator.dense() @ values`, by the fast op for each structure."""

import torch
from torch import Tensor

from ess.operators import Convolution, Identity, Operator, Product, RaggedFilter, Recurrence, Softmax, SpectralFilter
from ess.operators.ragged import spans
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.attention import attend
from zoo.ops.dispatch.op import Backend
from zoo.ops.fftconv.ragged import ragged_transform
from zoo.ops.gla.api import chunk_gla
from zoo.ops.precision import working_dtype
from zoo.ops.selective_scan.api import selective_scan


def apply_operator(op: Operator, values: Tensor, backend: Backend = "auto") -> Tensor:
    """`values` and the result are (B, G, L, P). Convolutions have P = 1."""
    if op.mask is None:
        return _apply(op, values, backend)
    real = op.mask[:, None, :, None]
    return torch.where(real, _apply(op, torch.where(real, values, 0), backend), 0)


def apply_filter(op: Convolution | SpectralFilter, u: Tensor, backend: Backend) -> Tensor:
    """`u` and the result are (B, L, G). It ignores the operator's mask."""
    pre, post = op.pre_gate, op.post_gate
    if isinstance(op, Convolution):
        return fft_conv(u.mT, op.weights, mode=op.mode, pre_gate=pre, post_gate=post, backend=backend).mT
    return spectral_filter(u.mT, op.weights, transform=op.transform, pre_gate=pre, post_gate=post, backend=backend).mT


def scan(op: Recurrence, values: Tensor, state: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
    """A recurrence's output from `state` on, and its final state."""
    shares_features = op.query.shape == op.key.shape == (op.batch, 1, op.length, op.state_size)
    has_fixed_rates = op.log_decay.shape == (1, op.groups, 1, op.state_size)
    if op.step is not None and values.shape[-1] == 1 and shares_features and has_fixed_rates:  # as in Mamba
        A, B, C, D = op.log_decay[0, :, 0], op.key[:, 0], op.query[:, 0], None if op.skip is None else op.skip[0]
        u, delta = values.squeeze(-1).mT, op.step.mT
        y, state = selective_scan(u, delta, A, B, C, D, causal=op.causal, initial_state=state, backend=backend)
        return y.mT[..., None], state
    q, k, g = op.factors()
    y, state = chunk_gla(q, k, values, g, initial_state=state, min_g=op.min_log_decay, backend=backend)
    if not op.causal:
        later, _ = chunk_gla(q.flip(2), k.flip(2), values.flip(2), g.flip(2), min_g=op.min_log_decay, backend=backend)
        y = y + later.flip(2) - (q.to(y.dtype) * k).sum(-1, keepdim=True) * values  # the diagonal counts once
    return y if op.skip is None else y + op.skip[..., None, None] * values, state


def _apply(op: Operator, values: Tensor, backend: Backend) -> Tensor:
    if isinstance(op, Convolution | SpectralFilter):
        return apply_filter(op, values.squeeze(-1).mT, backend).mT[..., None]
    if isinstance(op, RaggedFilter):
        return _apply_ragged(op, values.squeeze(-1))[..., None]
    if isinstance(op, Recurrence):
        return scan(op, values, None, backend)[0]
    if isinstance(op, Softmax):
        return attend(op.query, op.key, values, causal=op.causal, window=op.window, mask=op.mask, backend=backend)
    if isinstance(op, Product):
        for factor in op.factors:
            values = apply_operator(factor, values, backend)
        return values
    return values if isinstance(op, Identity) else op.dense() @ values


def _apply_ragged(op: RaggedFilter, u: Tensor) -> Tensor:
    """`u` and the result are (B, G, L)."""
    assert op.mask is not None
    transform = ragged_transform(op.transform, *spans(op.mask), op.length, working_dtype(u))
    y = transform.filter((u if op.pre_gate is None else u * op.pre_gate).mT, op.weights.mT).mT
    return y if op.post_gate is None else y * op.post_gate
