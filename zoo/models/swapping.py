"""What replacing attention shares between torch's layers and those of transformers."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from zoo.mixers import Mixer, create_mixer

BERTS = ("BertAttention", "RobertaAttention", "XLMRobertaAttention", "ElectraAttention")

Change = tuple[nn.Module, str, nn.Module]  # a parent, its attribute, and the new module there


def attention_of(module: Any) -> Any:
    """Return the self-attention in a BERT attention module or a GPT-2 block, and None for any other module."""
    kind = type(module).__name__  # by name, since transformers is optional
    if kind in BERTS and not getattr(module, "is_cross_attention", False):
        return getattr(module, "self", None)
    return getattr(module, "attn", None) if kind == "GPT2Block" else None


def mixer_like(like: nn.Module, spec: Mapping[str, Any], dim: int, causal: bool) -> Mixer:
    """Build a mixer on the device and in the dtype of another module."""
    weight, options = next(like.parameters()), dict(spec)
    return create_mixer(options.pop("name"), **options, dim=dim, causal=causal).to(weight.device, weight.dtype)


def apply_changes(changes: Iterable[Change]) -> None:
    for parent, attribute, module in changes:
        setattr(parent, attribute, module.train(parent.training))
