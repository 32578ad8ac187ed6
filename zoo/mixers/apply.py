"""`operator.dense() @ values`, by the fast op for each structure."""

import torch
from torch import Tensor

from ess.operators import Convolution, Identity, Operator, Product, Ragged, Recurrence, Softmax, SpectralFilter
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.attention import attend
from zoo.ops.backends import Backend
from zoo.ops.linear_scan import linear_scan
from zoo.ops.selective_scan import selective_scan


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
        return attend(op.query, op.key, values, causal=op.causal, visible=None if plain else op.visible(slice(0, op.length)))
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
    y = _scan(op, values, reverse=False)
    diagonal = None if op.skip is None else op.skip[..., None, None]
    if not op.causal:
        y = y + _scan(op, values, reverse=True)
        counted_twice = (op.query.to(y.dtype) * op.key).sum(-1, keepdim=True)
        if op.step is not None:
            counted_twice = counted_twice * op.step[..., None]
        diagonal = -counted_twice if diagonal is None else diagonal - counted_twice
    return y if diagonal is None else torch.addcmul(y, values, diagonal)


def _scan(op: Recurrence, values: Tensor, *, reverse: bool) -> Tensor:
    def in_order(tensor: Tensor) -> Tensor:
        return tensor.flip(2) if reverse else tensor

    shares_features = op.query.shape[1] == op.key.shape[1] == 1
    has_fixed_rates = op.log_decay.shape == (1, op.groups, 1, op.state_size)
    if op.step is not None and values.shape[-1] == 1 and shares_features and has_fixed_rates:
        x, delta = in_order(values.squeeze(-1)).mT, in_order(op.step).mT  # (B, L, G)
        key, query = in_order(op.key).squeeze(1), in_order(op.query).squeeze(1)  # (B, L, N)
        return in_order(selective_scan(x, delta, op.log_decay[0, :, 0], key, query).mT[..., None])
    query, key, log_decay = (in_order(factor) for factor in op.factors())
    return in_order(linear_scan(query, key, in_order(values), log_decay))


def _apply_by_length(op: Ragged, values: Tensor, backend: Backend) -> Tensor:
    by_position = values.transpose(1, 2)  # (B, L, G, P)
    y = torch.zeros_like(by_position)
    for group, part in op.parts:
        mixed = apply_operator(part, group.take(by_position).transpose(1, 2), backend)
        y[group.samples[:, None], group.positions] = mixed.transpose(1, 2).to(y.dtype)
    return y.transpose(1, 2)
