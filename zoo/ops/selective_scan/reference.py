"""The scan, a position at a time."""

from torch import Tensor

from zoo.ops.gla.reference import recurrent_gla


def selective_scan(x: Tensor, delta: Tensor, rate: Tensor, key: Tensor, query: Tensor) -> Tensor:
    """Per channel, `s_t = exp(delta_t rate) ⊙ s_{t-1} + delta_t x_t key_t` and `y_t = query_t · s_t`."""
    step = delta.mT[..., None]  # (B, E, L, 1)
    return recurrent_gla(query[:, None], key[:, None], step * x.mT[..., None], step * rate[:, None])[..., 0].mT
