"""Apply and join padding masks, which are (B, L), and True or 1 on real tokens."""

import torch
from torch import Tensor

from ess import Realization
from ess.operators.ragged import spans


def masked_readout(realization: Realization, mask: Tensor | None) -> Realization:
    return Realization(realization.branches, lambda mixed: zero_padding(realization.readout(mixed), mask))


def join_masks(old: Tensor | None, old_length: int, new: Tensor | None, new_length: int) -> Tensor | None:
    """Concatenate the masks of two consecutive chunks. None stands for a chunk without padding."""
    if old is None:
        return None if new is None else torch.cat([new.new_ones(len(new), old_length), new], dim=1)
    return torch.cat([old, old.new_ones(len(old), new_length) if new is None else new], dim=1)


def left_aligned(x: Tensor, mask: Tensor | None, *, undo: bool = False) -> Tensor:
    """Roll each sample of (B, L, D) so that its first real token is at position 0."""
    if mask is None:
        return x
    starts = spans(mask)[0][:, None]
    positions = (torch.arange(x.shape[1], device=x.device) + (-starts if undo else starts)) % x.shape[1]
    return x.gather(1, positions[..., None].expand_as(x))


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked positions of (B, L, D). It uses `where` and not a product, since NaN times zero is NaN."""
    return x if mask is None else torch.where(mask[..., None], x, 0)
