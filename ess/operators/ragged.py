"""Describe a spectral filter on a padded batch, where each sample has a transform of its own length."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators.base import Operator
from ess.operators.convolution import SpectralFilter


class RaggedFilter(Operator):
    """A RaggedFilter applies a `SpectralFilter` to each sample, from its first real token to its last.

    `response` is (B or 1, G, bins), and a sample takes as many of the first bins as it has. The gates are (B, G, L).
    """

    kind = "convolution"

    def __init__(
        self,
        response: Tensor,
        *,
        transform: Literal["dct", "dft"],
        mask: Tensor,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
    ) -> None:
        self.weights, self.transform, self.pre_gate, self.post_gate = response, transform, pre_gate, post_gate
        super().__init__(len(mask), response.shape[1], mask.shape[1], causal=False, mask=mask)

    def sample(self, index: int) -> tuple[Operator, int]:
        assert self.mask is not None
        row = slice(index, index + 1)
        start, end = (int(bound) for bound in spans(self.mask[row]))
        end = end or self.length  # all is padding, and the mask makes the matrix zero
        bins = end - start if self.transform == "dct" else (end - start) // 2 + 1
        pre, post = (None if gate is None else gate[row, :, start:end] for gate in (self.pre_gate, self.post_gate))
        response, mask = self.weights.expand(self.batch, -1, -1)[row, :, :bins], self.mask[row, start:end]
        own = SpectralFilter(
            response, transform=self.transform, length=end - start, pre_gate=pre, post_gate=post, mask=mask
        )
        return own, start

    def _block(self, rows: slice, columns: slice) -> Tensor:
        blocks = []
        for operator, start in map(self.sample, range(self.batch)):
            (i, row_padding), (j, column_padding) = (_overlap(s, start, operator.length) for s in (rows, columns))
            blocks.append(F.pad(operator.block(i, j), (*column_padding, *row_padding)))
        return torch.cat(blocks)


def spans(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's first real position and the one past its last. Both are 0 for a row that is all padding."""
    starts = mask.int().argmax(1)
    return starts, torch.where(mask.any(1), mask.shape[1] - mask.flip(1).int().argmax(1), 0)


def _overlap(wanted: slice, start: int, length: int) -> tuple[slice, tuple[int, int]]:
    """Return the part of `wanted` inside a sample, in the sample's own positions, and the padding around that part."""
    low, high = (min(max(bound - start, 0), length) for bound in (wanted.start, wanted.stop))
    before = min(max(start - wanted.start, 0), wanted.stop - wanted.start)
    return slice(low, high), (before, wanted.stop - wanted.start - before - (high - low))
