"""Use a model of transformers as the backbone of a run, with mixers in the place of some of its attention."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from zoo.hf.config import without_hub_code
from zoo.hf.positions import position_limit, repeat_positions
from zoo.hf.swapped import TransformersAdapter, changes_in, record_mixers
from zoo.mixers import Mixer
from zoo.mixers.layers.masking import zero_padding
from zoo.models.swapping import apply_changes, attention_layers
from zoo.ops.shapes import as_bool_mask
from zoo.pretrained.record import Pretrained
from zoo.utils.errors import InputError


def build_transformer(record: Pretrained, mixer: Mapping[str, Any], *, with_head: bool) -> Any:
    """Return the untrained model, with a decoder's head if asked for."""
    config = AutoConfig.for_model(**deepcopy(without_hub_code(record.config)))
    whole = (AutoModelForCausalLM if with_head else AutoModel).from_config(
        config, dtype=torch.float32, trust_remote_code=False
    )
    layers, spec = attention_layers(whole), {key: value for key, value in mixer.items() if key != "causal"}
    for number in record.layers:
        apply_changes(changes_in(layers[number], spec, None, number))
    if record.positions:
        repeat_positions(whole.base_model, record.positions)
    record_mixers(whole)
    return whole


class TransformerBackbone(nn.Module):
    """A TransformerBackbone maps token ids, (B, L), to the last hidden states, (B, L, dim).

    The token embeddings are not trained.
    """

    def __init__(self, model: Any, record: Pretrained, reads_pairs: bool = False) -> None:
        super().__init__()
        self.reads_pairs = reads_pairs  # else a separator in a text is a token like any other
        self.model, self.record, self.dim = model, record, model.config.hidden_size
        self.limit = position_limit(model)
        self.cache_name = next((name for name in ("cache", "past_key_values") if _takes(model, name)), None)
        self.without_cache = {"use_cache": False} if _takes(model, "use_cache") else {}
        for unused in (model.get_input_embeddings(), getattr(model, "pooler", None) or nn.Identity()):
            unused.requires_grad_(False)

    def mixers(self) -> dict[int, Mixer]:
        """Return the mixers by the number of their layer."""
        return {part.layer_idx: part.mixer for part in self.model.modules() if isinstance(part, TransformersAdapter)}

    def arguments(self, tokens: Tensor, mask: Tensor | None = None) -> dict[str, Any]:
        """Return the keywords of the model's own `forward`."""
        self.check_length(tokens.shape[1])
        arguments = {"input_ids": tokens} | ({} if mask is None else {"attention_mask": mask})
        if self.reads_pairs and self.record.separator is not None:
            ends = (tokens == self.record.separator).long()
            arguments["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
        return arguments

    def check_length(self, length: int, fix: str = "task.max_length", what: str = "An input") -> None:
        if self.limit and not torch.compiler.is_compiling() and length > self.limit:
            cause = f"{what} has {length:,} tokens, and {self.record.name} reads at most {self.limit:,}."
            raise InputError(f"{cause} Add {fix}={self.limit}, or less. Only a model without attention has no limit.")

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = as_bool_mask(tokens[..., None], mask)
        arguments = self.arguments(tokens, mask)
        if mask is not None and self.record.positions and not self.record.causal:
            arguments["attention_mask"] = mask[:, None, None]  # or the model would make one of L × L
        return zero_padding(self.model(**arguments, **self.without_cache).last_hidden_state, mask)

    def step(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Return the outputs for the next tokens, and the model's cache, which it changes in place."""
        if not self.record.causal or self.cache_name is None:
            raise InputError(f"{self.record.name} cannot be decoded a token at a time.")
        outputs = self.model(input_ids=tokens, use_cache=True, **{self.cache_name: state})
        return outputs.last_hidden_state, outputs[self.cache_name]

    def attention_state(self, length: int) -> int:
        """Count the numbers in the keys and values of the layers that are still attention."""
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = heads * (getattr(config, "head_dim", None) or self.dim // config.num_attention_heads)
        return 2 * length * width * (config.num_hidden_layers - len(self.record.layers))


def _takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters
