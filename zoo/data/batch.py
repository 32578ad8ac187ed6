"""Hold the examples that go through a model together, and copy them to a device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """A Batch holds inputs, targets and an optional mask. Each tensor has a row per example."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None  # (B, L) bool, True on real tokens

    @property
    def size(self) -> int:
        return len(self.inputs)

    def select(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.inputs[rows], self.targets[rows], None if self.mask is None else self.mask[rows])

    def split(self, size: int) -> list["Batch"]:
        return [self.select(slice(start, start + size)) for start in range(0, self.size, size)]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(to_device(tensor, device) for tensor in self.tensors()))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. A copy to a GPU goes through pinned memory, so that the host does not wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
