"""Turn the arguments of a model in transformers into the mask and the `seq_idx` of a backbone."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.shapes import as_bool_mask
from zoo.utils.errors import InputError

# These change no output: Trainer's count is for the loss, and flash attention's sizes follow from `cu_seq_lens_q`.
WITHOUT_EFFECT = ("num_items_in_batch", "max_length_q", "max_length_k")


def refuse_unsupported(arguments: Mapping[str, Any]) -> None:
    """Refuse each of the arguments that a model does not name, unless it asks for nothing."""
    for name, value in arguments.items():
        if value is None or name in WITHOUT_EFFECT:
            continue
        if name == "output_attentions":
            if value:
                raise InputError("A mixer gives no output_attentions. ess.audit measures the matrix behind it.")
        elif name != "token_type_ids" or value.any():
            raise InputError(
                f"This model does not support the argument {name}. "
                "It takes padding by attention_mask, and packed sequences by position_ids, seq_idx or cu_seq_lens_q."
            )


def padding_mask(inputs: Tensor, attention_mask: Tensor | None, *, is_chunk: bool) -> Tensor | None:
    """Return the bool mask of `inputs`, or None if there is no mask or a decoded chunk has no padding.

    The `attention_mask` of a chunk also covers the earlier tokens, whose part is cut off.
    """
    mask = attention_mask
    if mask is None:
        return None
    if mask.is_floating_point() and mask.any() and ((mask == 0) | (mask == 1)).all():
        mask = mask.bool()  # peft makes such masks. An additive one has no 1, and is refused below
    if is_chunk and mask.ndim == 2:
        mask = mask[:, -inputs.shape[1] :]
        if mask.all():
            return None
    return as_bool_mask(inputs, mask, "attention_mask")


def sequences_by_positions(position_ids: Tensor, mask: Tensor | None) -> Tensor | None:
    """Number the packed sequences, which start wherever `position_ids` jump. Return None if no row is packed."""
    real = torch.ones_like(position_ids, dtype=torch.bool) if mask is None else mask
    if position_ids.shape[-1] != real.shape[-1]:
        raise InputError(f"position_ids must have {real.shape[-1]} positions in a row, not {position_ids.shape[-1]}.")
    positions, columns = position_ids.expand_as(real), torch.arange(real.shape[1], device=real.device)
    previous = F.pad(columns.where(real, -1).cummax(1).values, (1, -1), value=-1)  # the real column before each
    rise = positions - positions.gather(1, previous.clamp(min=0))
    counts_on = (rise == 1) | (rise == columns - previous)  # padding may or may not have been counted
    starts = real & (previous >= 0) & ~counts_on
    return starts.cumsum(1) if starts.any() else None


def sequences_by_ends(inputs: Tensor, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor | None) -> Tensor:
    """Number the packed sequences from flash attention's cumulative lengths, which run over all rows."""
    count = inputs.shape[0] * inputs.shape[1]
    if cu_seq_lens_q[-1] != count or (cu_seq_lens_k is not None and not torch.equal(cu_seq_lens_q, cu_seq_lens_k)):
        raise InputError(f"cu_seq_lens_q must end at the number of tokens, {count}, and cu_seq_lens_k must equal it.")
    tokens = torch.arange(count, device=cu_seq_lens_q.device)
    return torch.bucketize(tokens, cu_seq_lens_q, right=True).view(inputs.shape[:2])
