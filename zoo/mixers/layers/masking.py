"""Padding masks: (B, L) bool, True on real tokens."""

import torch
from torch import Tensor

from ess import Realization
from zoo.utils.errors import InputError


def masked_readout(realization: Realization, mask: Tensor | None) -> Realization:
    return Realization(realization.branches, lambda mixed: zero_padding(realization.readout(mixed), mask))


def check_mask(x: Tensor, mask: Tensor | None, name: str = "mask") -> None:
    if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:2]):
        raise InputError(
            f"{name} must be a bool tensor of shape {tuple(x.shape[:2])}, True on real tokens, "
            f"not {mask.dtype} {tuple(mask.shape)}."
        )


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked positions of (B, L, D). It selects, since NaN times zero is NaN."""
    return x if mask is None else torch.where(mask[..., None], x, 0)
