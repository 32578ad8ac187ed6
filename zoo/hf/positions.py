"""Let a model that has no attention left read inputs that are longer than its table of positions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.codecs.base import MAX_LENGTH

RECORD = "zoo_positions"  # the config's field with the number of positions that are used
HOLDERS = ("embeddings", "wpe")  # a model's attributes that are or that hold the table


def repeat_positions(model: Any, count: int) -> None:
    """Use the first `count` positions as they are, and after them the second half of those again and again."""
    setattr(model.config, RECORD, count)
    for name, module in model.named_children():
        restore_positions(model, name, module)


def restore_positions(parent: nn.Module, name: str, module: Any) -> None:
    """Repeat a model's positions if its config records that, when its embeddings are attached to it.

    This is a registration hook, so it is called for every module. Other modules stay as they are.
    """
    if name not in HOLDERS or not (count := getattr(vars(parent).get("config"), RECORD, None)):
        return
    table = getattr(module, "position_embeddings", module)
    table.register_forward_pre_hook(partial(_repeated, min(count, table.num_embeddings)))
    size = MAX_LENGTH + 2  # RoBERTa counts from 2
    if hasattr(module, "position_ids"):
        module.position_ids = torch.arange(size, device=module.position_ids.device)[None]
    if hasattr(module, "token_type_ids"):
        module.token_type_ids = torch.zeros_like(module.position_ids)


def position_limit(model: Any) -> int | None:
    """Return the most tokens that a model reads. XLNet states −1 for no limit, and RoBERTa skips its padding index."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    if limit < 0 or getattr(model.config, RECORD, None):
        return None
    padding = getattr(getattr(getattr(model, "embeddings", None), "position_embeddings", None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def _repeated(count: int, table: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    (positions,), half = args, max(count // 2, 1)
    return (positions.where(positions < count, count - half + (positions - count) % half),)
