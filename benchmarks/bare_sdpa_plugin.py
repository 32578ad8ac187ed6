"""A peer for `zoo bench`: `mixers=[orchid,bare_sdpa] plugins=[benchmarks/bare_sdpa_plugin.py]`."""

import torch.nn.functional as F
from torch import Tensor, nn

import zoo

HEAD_WIDTH = 64


@zoo.register_mixer("bare_sdpa")
class BareAttention(zoo.Mixer):
    """Two projections around bidirectional SDPA, and nothing else: the fastest layer that Orchid could replace."""

    def __init__(self, dim: int, seq_len: int) -> None:
        super().__init__(dim, seq_len, causal=False)
        self.in_proj, self.out_proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.in_proj(x).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2))
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
