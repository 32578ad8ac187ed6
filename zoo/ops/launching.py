"""Provide the helpers that the launchers of all kernels share."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """Rows describes (B, L, C) to a kernel, as B · L contiguous rows that lie `stride` apart. `data` may be None."""

    data: Tensor | None
    stride: int


def rows(tensor: Tensor | None) -> Rows:
    """Describe a (B, L, C) tensor as `Rows`. A slice of channels is used in place, and any other layout is copied."""
    if tensor is None:
        return Rows(None, 0)
    tensor = tensor.resolve_neg()
    batch, length, channels = tensor.shape
    if tensor.stride(2) == 1 and length > 1 and (batch == 1 or tensor.stride(0) == length * tensor.stride(1)):
        return Rows(tensor, tensor.stride(1))
    return Rows(tensor.contiguous(), channels)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
