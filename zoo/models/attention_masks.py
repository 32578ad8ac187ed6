"""Check that a mask which was made for attention asks only for what a mixer can do."""

import torch
from torch import Tensor

from zoo.ops.dispatch.hardware import is_capturing
from zoo.utils.errors import InputError

FOR_CAUSAL = "For a causal mask, give replace_attention causal=True."


def hidden_keys(mask: Tensor) -> Tensor:
    """Return where a mask in torch's convention hides a key."""
    if not mask.is_floating_point():
        return mask.bool()
    require(
        ((mask == 0) | (mask <= -1e3)).all(),
        "This mask adds a bias to the scores, and a mixer has no scores. Use a bool mask, or only 0 and -inf.",
    )
    return mask != 0


def check_pattern(seen: Tensor, real: Tensor | None, causal: bool) -> None:
    """Refuse a mask `seen`, (..., L, L), unless it hides just the padding and, if `causal`, the future.

    Rows of padding do not count.
    """
    differs = seen != (torch.ones_like(seen).tril() if causal else torch.ones_like(seen))
    if real is not None:
        differs = differs & real[:, :, None] & real[:, None, :]
    pattern, fix = ("a causal mask and padding", "") if causal else ("padding", f" {FOR_CAUSAL}")
    require(~differs.any(), f"This mixer supports {pattern}, and no other mask, such as that of packed sequences.{fix}")


def require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling() or is_capturing(condition.device):  # a graph cannot wait for the value
        torch._assert_async(condition, message)
    elif not condition:
        raise InputError(message)
