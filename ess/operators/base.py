"""The interface of every operator."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Operator(ABC):
    """B × G matrices of size L × L, which are built only on request.

    `mask` is (B, L), True on real tokens. The rows and columns of other positions are zero.
    """

    def __init__(self, batch: int, groups: int, length: int, *, causal: bool, mask: Tensor | None) -> None:
        if mask is not None:
            if mask.dtype != torch.bool or mask.ndim != 2 or mask.shape[1] != length or batch not in (1, len(mask)):
                raise ValueError(f"mask must be bool ({batch}, {length}), not {mask.dtype} {tuple(mask.shape)}.")
            batch = len(mask)
        self.batch, self.groups, self.length = batch, groups, length
        self.causal, self.mask = causal, mask

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.groups, self.length, self.length

    def dense(self) -> Tensor:
        """The whole, (B, G, L, L)."""
        return self.block(slice(None), slice(None))

    def block(self, rows: slice, columns: slice) -> Tensor:
        """`dense()[..., rows, columns]`, without the rest."""
        i, j = range(self.length)[rows], range(self.length)[columns]
        if i.step != 1 or j.step != 1:
            raise ValueError("A block takes consecutive rows and columns.")
        rows, columns = slice(i.start, i.start + len(i)), slice(j.start, j.start + len(j))
        block = self._block(rows, columns).expand(self.batch, self.groups, -1, -1)
        if self.mask is None:
            return block
        return torch.where(self.mask[:, None, rows, None] & self.mask[:, None, None, columns], block, 0)

    @abstractmethod
    def _block(self, rows: slice, columns: slice) -> Tensor:
        """The block before masking, (B or 1, G or 1, rows, columns). Both slices have their bounds."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, causal={self.causal})"


def indices(rows: slice, columns: slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """Row and column numbers that broadcast to a block."""
    i, j = (torch.arange(part.start, part.stop, device=device) for part in (rows, columns))
    return i[:, None], j


def broadcast_shape(**tensors: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*tensors.values()))
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in tensors.items())
        raise ValueError(f"These shapes do not fit together: {shapes}.") from None
