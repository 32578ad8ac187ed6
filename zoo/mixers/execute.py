"""`operator.dense() @ values`, by the fast op for each structure."""

import torch
from torch import Tensor

from ess.operators import Convolution, Identity, Operator, Product, Ragged, Recurrence, Softmax, SpectralFilter
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.attention import attend
from zoo.ops.fftconv.backends import Backend
from zoo.ops.gla.chunk import chunk_gla
from zoo.ops.selective_scan.spans import selective_scan


def apply_operator(op: Operator, values: Tensor, backend: Backend = "auto") -> Tensor:
    """`values` and the result are (B, G, L, P). Convolutions have P = 1."""
    if op.mask is None:
        return _apply(op, values, backend)
    real = op.mask[:, None, :, None]
    return torch.where(real, _apply(op, torch.where(real, values, 0), backend), 0)


def _apply(op: Operator, values: Tensor, backend: Backend) -> Tensor:
    if isinstance(op, Convolution | SpectralFilter):
        return _filter(op, values.squeeze(-1), backend)[..., None]
    if isinstance(op, Recurrence):
        return _recur(op, values)
    if isinstance(op, Softmax):
        plain = op.mask is None and op.window is None
        return attend(
            op.query, op.key, values, causal=op.causal, visible=None if plain else op.visible(slice(0, op.length))
        )
    if isinstance(op, Product):
        for factor in op.factors:
            values = apply_operator(factor, values, backend)
        return values
    if isinstance(op, Ragged):
        return _apply_by_length(op, values, backend)
    return values if isinstance(op, Identity) else op.dense() @ values


def _filter(op: Convolution | SpectralFilter, u: Tensor, backend: Backend) -> Tensor:
    pre, post = op.pre_gate, op.post_gate
    if isinstance(op, Convolution):
        return fft_conv(u, op.weights, mode=op.mode, pre_gate=pre, post_gate=post, backend=backend)
    return spectral_filter(u, op.weights, transform=op.transform, pre_gate=pre, post_gate=post, backend=backend)


def _recur(op: Recurrence, values: Tensor) -> Tensor:
    shares_features = op.query.shape == op.key.shape == (op.batch, 1, op.length, op.state_size)
    has_fixed_rates = op.log_decay.shape == (1, op.groups, 1, op.state_size)
    if op.step is not None and values.shape[-1] == 1 and shares_features and has_fixed_rates:
        return _recur_per_channel(op, op.step.mT, values.squeeze(-1).mT).mT[..., None]
    query, key, log_decay = op.factors()
    y = chunk_gla(query, key, values, log_decay)
    if not op.causal:
        backward = chunk_gla(query.flip(2), key.flip(2), values.flip(2), log_decay.flip(2)).flip(2)
        y = y + backward - (query.to(y.dtype) * key).sum(-1, keepdim=True) * values  # the diagonal counts once
    return y if op.skip is None else y + op.skip[..., None, None] * values


def _recur_per_channel(op: Recurrence, delta: Tensor, x: Tensor) -> Tensor:
    """`delta`, `x` and the result are (B, L, G)."""
    rate, key, query = op.log_decay.flatten(0, 2), op.key.squeeze(1), op.query.squeeze(1)
    y = selective_scan(x, delta, rate, key, query)
    if not op.causal:
        backward = selective_scan(x.flip(1), delta.flip(1), rate, key.flip(1), query.flip(1)).flip(1)
        y = y + backward - (query.to(y.dtype) * key).sum(-1, keepdim=True) * delta * x
    return y if op.skip is None else y + op.skip * x


def _apply_by_length(op: Ragged, values: Tensor, backend: Backend) -> Tensor:
    by_position = values.transpose(1, 2)  # (B, L, G, P)
    y = torch.zeros_like(by_position)
    for group, part in op.parts:
        mixed = apply_operator(part, group.take(by_position).transpose(1, 2), backend)
        y[group.samples[:, None], group.positions] = mixed.transpose(1, 2).to(y.dtype)
    return y.transpose(1, 2)
