"""Define the interface that every operator has."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, Self

import torch
from torch import Tensor

Direction = Literal["forward", "backward"]
Kind = Literal["recurrence", "attention", "convolution", "matrix"]

ENTRIES_AT_ONCE = 2**24


class Operator(ABC):
    """An Operator stands for B × G matrices of size L × L, which are built only on request.

    `mask` is (B, L), True on real tokens. The rows and columns of other positions are zero.
    Every other tensor that an operator holds starts with the axes (B or 1, G or 1).
    """

    kind: Kind = "matrix"
    reach: int | None = None  # the largest lag with an entry, where the structure bounds it
    state_size: int | None = None  # where a state of a fixed size computes it

    def __init__(self, batch: int, groups: int, length: int, *, causal: bool, mask: Tensor | None) -> None:
        if mask is not None:
            if mask.dtype != torch.bool or mask.ndim != 2 or mask.shape[1] != length or batch not in (1, mask.shape[0]):
                raise ValueError(f"mask must be bool ({batch}, {length}), not {mask.dtype} {tuple(mask.shape)}.")
            batch = mask.shape[0]
        self.batch, self.groups, self.length = batch, groups, length
        self.causal, self.mask = causal, mask

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.groups, self.length, self.length

    def dense(self) -> Tensor:
        """Build the whole matrices, (B, G, L, L)."""
        return self.block(slice(None), slice(None))

    def block(self, rows: slice, columns: slice) -> Tensor:
        """Return `dense()[..., rows, columns]`, without building the rest."""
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
        """Return the block before masking, (B or 1, G or 1, rows, columns). Both slices have a start and a stop."""

    def apply(self, values: Tensor) -> Tensor:
        """Compute `dense() @ values` for values of (B, G, L, P), in plain torch and a few rows at a time."""
        count = max(ENTRIES_AT_ONCE // (self.batch * self.groups * self.length), 1)
        values = values if self.mask is None else torch.where(self.mask[:, None, :, None], values, 0)
        blocks = (self.block(slice(row, row + count), slice(None)) for row in range(0, self.length, count))
        dtype = torch.promote_types(self.block(slice(1), slice(1)).dtype, values.dtype)
        return torch.cat([block.to(dtype) @ values.to(dtype) for block in blocks], dim=2)

    def block_footprint(self, rows: int, columns: int) -> int:
        """Count the numbers that are touched in building a block of this size from one matrix."""
        return rows * columns

    def theoretical_state(self, cuts: Tensor, sources: Tensor, direction: Direction) -> Tensor:
        """Return the TSS at `cuts`, where `sources` counts the real tokens on the sending side of each cut.

        Both arguments and the result are (B, cuts), on the CPU.
        """
        if self.state_size is not None:
            return torch.full_like(sources, self.state_size)
        return sources.clamp(max=self.reach) if self.reach is not None else sources

    def sample(self, index: int) -> tuple["Operator", int]:
        """Return one sample's operator, and the position in the padded sequence at which it starts."""
        part = self.map(lambda tensor: tensor if len(tensor) == 1 else tensor[index : index + 1])
        return part._resized(1, self.groups, None if self.mask is None else self.mask[index : index + 1]), 0

    def channels(self, groups: list[int]) -> "Operator":
        """Return an operator with only these of each sample's G matrices."""
        part = self.map(lambda tensor: tensor if tensor.shape[1] == 1 else tensor[:, groups])
        return part._resized(self.batch, len(groups), self.mask)

    def expanded(self, batch: int) -> "Operator":
        """Return the operator for a whole batch, where this one may have a batch size of 1."""
        mask = None if self.mask is None else self.mask.expand(batch, -1)
        return self.map(lambda tensor: tensor)._resized(batch, self.groups, mask)

    def masked(self, mask: Tensor) -> "Operator":
        """Return a copy with this mask. The operator must have none of its own."""
        return self.map(lambda tensor: tensor)._resized(len(mask), self.groups, mask.to(self.device))

    def precise(self) -> Self:
        """Return a copy in double precision, outside autograd.

        Apple's GPUs have no doubles, so there the copy is on the CPU.
        """
        device = torch.device("cpu") if self.device.type == "mps" else self.device
        part = self.map(lambda t: t.detach().to(device).to(torch.complex128 if t.is_complex() else torch.float64))
        return part._resized(self.batch, self.groups, None if self.mask is None else self.mask.to(device))

    @property
    def device(self) -> torch.device:
        return self.tensors()[0].device

    def tensors(self) -> list[Tensor]:
        return [value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "mask"]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and name != "mask":
                setattr(changed, name, change(value))
        return changed

    def _resized(self, batch: int, groups: int, mask: Tensor | None) -> Self:
        """Finish a copy that `map` made."""
        self.batch, self.groups, self.mask = batch, groups, mask
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, causal={self.causal})"


def indices(rows: slice, columns: slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the row and column numbers of a block, shaped so that they broadcast against each other."""
    i, j = (torch.arange(part.start, part.stop, device=device) for part in (rows, columns))
    return i[:, None], j


def broadcast_shape(**tensors: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast shapes of one length. Torch's own function takes as long as a decoded token's whole update."""
    sizes = []
    for axis in zip(*tensors.values(), strict=True):
        size = 1
        for own in axis:
            if own != 1:
                if size != 1 and own != size:
                    shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in tensors.items())
                    raise ValueError(f"These shapes do not fit together: {shapes}.")
                size = own
        sizes.append(size)
    return tuple(sizes)
