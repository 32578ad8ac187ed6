"""Describe a causal convolution whose kernel changes along the sequence."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ess.operators.base import Operator, indices
from ess.operators.convolution import Convolution
from ess.operators.ragged import spans


class PiecewiseConvolution(Operator):
    """A PiecewiseConvolution uses a different kernel for each range of rows.

    Each kernel, (B, G, K), serves the rows from the previous kernel's length up to its own. The last has L taps.

    Rows count from a sample's first real token. The gates are (B, G, L).
    """

    kind = "convolution"

    def __init__(self, kernels: Sequence[Tensor], *, pre_gate: Tensor, post_gate: Tensor, mask: Tensor | None) -> None:
        self.ends = [kernel.shape[-1] for kernel in kernels]
        self.weights = torch.cat([kernel.expand(*pre_gate.shape[:2], -1) for kernel in kernels], dim=-1)
        self.pre_gate, self.post_gate = pre_gate, post_gate
        super().__init__(*pre_gate.shape, causal=True, mask=mask)

    def kernels(self) -> tuple[Tensor, ...]:
        return self.weights.split(self.ends, dim=-1)

    def pieces(self) -> Iterator[tuple[int, Convolution]]:
        """Yield the row at which each kernel ends, and its convolution. The operator must hold a single sample."""
        start = 0 if self.mask is None else int(spans(self.mask)[0])
        for end, kernel in zip(self.ends, self.kernels(), strict=True):
            piece = Convolution(kernel, pre_gate=self.pre_gate, post_gate=self.post_gate, mask=self.mask)
            yield start + end, piece

    def _block(self, rows: slice, columns: slice) -> Tensor:
        i, j = indices(rows, columns, self.device)
        start = i.new_zeros(1, 1, 1) if self.mask is None else spans(self.mask)[0][:, None, None]
        offsets = torch.zeros_like(i - start)  # of each row's kernel in `weights`, (B or 1, rows, 1)
        for end, offset in zip(self.ends, accumulate(self.ends), strict=True):
            offsets = torch.where(i - start >= end, offset, offsets)
        is_entry = (start <= j) & (j <= i)
        places = torch.where(is_entry, offsets + i - j, 0).flatten(1)[:, None].expand(self.batch, self.groups, -1)
        taps = self.weights.gather(2, places).unflatten(2, is_entry.shape[1:])
        return (
            torch.where(is_entry[:, None], taps, 0)
            * self.pre_gate[..., None, columns]
            * self.post_gate[..., rows, None]
        )
