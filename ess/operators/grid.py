"""Describe a filter of images as an operator, whose positions are the pixels in reading order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators.base import Operator, indices


class GridFilter(Operator):
    """A GridFilter computes `y = post_gate ⊙ F⁻¹(response ⊙ F(pre_gate ⊙ u))`, where `F` is the 2D DCT.

    The response and both gates are (B or 1, G, H, W).
    """

    def __init__(self, response: Tensor, *, pre_gate: Tensor, post_gate: Tensor) -> None:
        self.response, self.pre_gate, self.post_gate = response, pre_gate.flatten(2), post_gate.flatten(2)
        super().__init__(*self.pre_gate.shape, causal=False, mask=None)

    def block_footprint(self, rows: int, columns: int) -> int:
        return 2 * rows * columns + 4 * self.length

    def _block(self, rows: slice, columns: slice) -> Tensor:
        """Build a block from the filter's impulse response `g`, which is even and has twice the image's period.

        Along each axis, the filter is `g[|i - j|] + g[i + j + 1]`.
        """
        height, width = self.response.shape[-2:]
        g = torch.fft.irfft(F.pad(self.response, (0, 1)), 2 * width)
        g = torch.fft.irfft(F.pad(g, (0, 0, 0, 1)), 2 * height, dim=-2)
        i, j = indices(rows, columns, g.device)
        down, across = (((a - b).abs(), a + b + 1) for a, b in ((i // width, j // width), (i % width, j % width)))
        block = sum(g[..., row, column] for row in down for column in across)
        return self.post_gate[..., rows, None] * block * self.pre_gate[..., None, columns]
