"""`Orchid2d` on the square grid of an image's patches, as a mixer for `plugins=`."""

import math

from torch import Tensor

import zoo
from zoo.mixers import Orchid2d


@zoo.register_mixer("orchid2d")
class OnAGrid(zoo.Mixer):
    def __init__(self, dim: int, seq_len: int, causal: bool = False) -> None:
        super().__init__(dim, seq_len, causal)
        self.inner = Orchid2d(dim, math.isqrt(seq_len), filter_width=40, filter_decay=(0.0, 1.0))  # 1D Orchid's size

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.unflatten(1, (math.isqrt(x.shape[1]), -1))).flatten(1, 2)
