"""Provide the helpers for replacing attention that torch's layers and those of transformers share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from zoo.mixers import Mixer, create_mixer

Change = tuple[nn.Module, str, nn.Module]  # a parent, its attribute, and the new module there


class Family(NamedTuple):
    """A Family says where a layer of transformers keeps its self-attention. Each field is a path from that layer."""

    attention: str
    inputs: tuple[str, ...]  # the projections to queries, keys and values, or one to all three
    output: str  # the projection after it


BERT = Family("self", ("self.query", "self.key", "self.value"), "output.dense")
# By the name of the class, since transformers is optional.
FAMILIES = dict.fromkeys(("BertAttention", "RobertaAttention", "XLMRobertaAttention", "ElectraAttention"), BERT) | {
    "TransformerBlock": Family(
        "attention", ("attention.q_lin", "attention.k_lin", "attention.v_lin"), "attention.out_lin"
    ),
    "GPT2Block": Family("attn", ("attn.c_attn",), "attn.c_proj"),
    "LlamaDecoderLayer": Family(
        "self_attn", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
    ),
}
FAMILY_NAMES = "BERT, RoBERTa, ELECTRA, DistilBERT, GPT-2 or Llama"


def family_of(module: Any) -> Family | None:
    """Return the family of a layer that holds self-attention, and None for any other module."""
    kind = type(module)
    is_namesake = kind.__name__ == "TransformerBlock" and "distilbert" not in kind.__module__
    return None if is_namesake or getattr(module, "is_cross_attention", False) else FAMILIES.get(kind.__name__)


def attention_of(module: Any) -> Any:
    """Return a layer's self-attention or what has replaced it, and None for any other module."""
    family = family_of(module)
    return family and getattr(module, family.attention, None)


def attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if attention_of(module) is not None]


def mixer_like(like: nn.Module, spec: Mapping[str, Any], dim: int, causal: bool) -> Mixer:
    """Build a mixer on the device and in the dtype of another module."""
    weight, options = next(like.parameters()), dict(spec)
    return create_mixer(options.pop("name"), **options, dim=dim, causal=causal).to(weight.device, weight.dtype)


def apply_changes(changes: Iterable[Change]) -> None:
    for parent, attribute, module in changes:
        setattr(parent, attribute, module.train(parent.training))
