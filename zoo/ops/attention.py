"""Softmax attention with padding and a window."""

import torch.nn.functional as F
from torch import Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, *, causal: bool, visible: Tensor | None) -> Tensor:
    """All are (B, H, L, ·). `visible` (B or 1, 1, L, L), where given, holds causality too."""
    return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, is_causal=causal and visible is None)
