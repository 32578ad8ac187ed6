"""`Orchid2d` on the square grid of an image's patches, as a mixer for `plugins=`."""

import math

from torch import Tensor

import zoo
from zoo.mixers import Orchid2d

FILTER_WIDTH = 37  # gives 1D Orchid's parameter count at width 64


@zoo.register_mixer("orchid2d")
class OnAGrid(zoo.Mixer):
    def __init__(self, dim: int, seq_len: int, *, causal: bool = False, short_conv: int = 3) -> None:
        super().__init__(dim, seq_len, causal)
        self.side = math.isqrt(seq_len)
        if causal or self.side**2 != seq_len:
            raise ValueError("orchid2d reads a whole square grid, as in task=cifar10.")
        self.inner = Orchid2d(dim, self.side, short_conv=short_conv, filter_width=FILTER_WIDTH, filter_decay=(0.0, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.unflatten(1, (self.side, self.side))).flatten(1, 2)
