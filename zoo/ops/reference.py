"""Plain versions of the ops, written to be read. The fast paths are tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.precision import common_dtype, widen, working_dtype
from zoo.ops.transforms import real_ends_


def gated_filter(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str) -> Tensor:
    """`fft_conv` or `spectral_filter` by autograd through `rfft`. `kind` is the mode or the transform."""
    dtype, length = working_dtype(u, weights, pre, post), u.shape[-1]
    z = u.to(dtype) if pre is None else u.to(dtype) * pre
    weights, start = widen(weights, dtype), 0
    if kind == "dct":  # a circular convolution of the even extension
        z, size, gains = torch.cat([z, z.flip(-1)], dim=-1), 2 * length, F.pad(weights, (0, 1))
    elif kind == "dft":
        size, gains = length, real_ends_(weights.clone(), length)
    else:
        size = length if kind == "circular" else 2 * length
        start = weights.shape[-1] // 2 if kind == "bidirectional" else 0
        gains = torch.fft.rfft(weights, size)
    y = torch.fft.irfft(torch.fft.rfft(z, size) * gains, size)[..., start : start + length]
    return (y if post is None else y * post).to(common_dtype(u, pre, post))


def linear_scan(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    """`S_t = diag(exp(log_decay_t)) S_{t-1} + key_t value_tᵀ` and `y_t = S_tᵀ query_t`."""
    state = value.new_zeros(())
    outputs = []
    for t in range(value.shape[-2]):
        written = key[..., t, :, None] * value[..., t, None, :]  # (B, G, N, P)
        state = log_decay[..., t, :, None].exp() * state + written
        outputs.append((query[..., t, :, None] * state).sum(-2))
    return torch.stack(outputs, dim=-2)


def selective_scan(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """Per channel, `s_t = exp(delta_t rate) ⊙ s_{t-1} + delta_t x_t key_t` and `y_t = query_t · s_t`."""
    step = delta.mT[..., None]  # (B, E, L, 1)
    return linear_scan(query[:, None], key[:, None], step * x.mT[..., None], step * rate[:, None])[..., 0].mT
