"""Replace the self-attention of an existing model with a mixer."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from zoo.mixers import Mixer
from zoo.mixers.base import SEQ_LEN, call_with_mask
from zoo.models.attention_masks import FOR_CAUSAL, check_pattern, hidden_keys
from zoo.models.backbone import MixerSpec, as_specs
from zoo.models.swapping import FAMILY_NAMES, Change, apply_changes, attention_of, mixer_like
from zoo.utils.errors import InputError

Model = TypeVar("Model", bound=nn.Module)
TorchLayer = nn.TransformerEncoderLayer | nn.TransformerDecoderLayer


def replace_attention(
    model: Model,
    mixer: MixerSpec,
    *,
    seq_len: int | None = None,
    causal: bool | None = None,
    layers: int | Sequence[int] | None = None,
) -> Model:
    """Put a new, untrained mixer in the place of each self-attention. It changes the model, and returns it.

    To keep what a pretrained model knows, use `zoo.convert`.

    Args:
        model: A module that holds torch's `TransformerEncoderLayer` or `TransformerDecoderLayer`, or the layers of
            BERT, RoBERTa, ELECTRA, DistilBERT, GPT-2 or Llama from transformers.
        mixer: A registered name, or a mapping with a `name` and options.
        seq_len: The usual length. None is the config's `max_position_embeddings`, or else 1024.
        causal: Whether the mixers in torch's layers are causal, which those layers know only from a call's mask. None
            is False for an encoder layer and True for a decoder layer. A model of transformers keeps its direction.
        layers: The numbers of the layers to change, for a hybrid. None is all. An earlier mixer there is replaced.
    """
    (spec,) = as_specs([mixer])
    causal, found = spec.pop("causal", causal), _attention_layers(model)
    if not found:
        raise InputError(f"{type(model).__name__} has no self-attention of torch's Transformer layers, {FAMILY_NAMES}.")
    chosen = range(len(found)) if layers is None else [layers] if isinstance(layers, int) else list(layers)
    if not all(-len(found) <= layer < len(found) for layer in chosen):
        raise InputError(f"The model has {len(found)} layers of self-attention, so layers cannot be {chosen}.")
    seq_len = seq_len or getattr(getattr(model, "config", None), "max_position_embeddings", SEQ_LEN)
    spec = {"seq_len": seq_len} | spec

    # All are built before any is put in, so that an error leaves the model as it was.
    apply_changes(
        [change for layer in chosen for change in _changes_in(found[layer], spec, causal, layer % len(found))]
    )
    if not all(isinstance(layer, TorchLayer) for layer in found):
        from zoo.hf.swapped import record_mixers

        record_mixers(model)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _attention_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, TorchLayer) or attention_of(module) is not None]


def _changes_in(layer: nn.Module, spec: dict[str, Any], causal: bool | None, number: int) -> list[Change]:
    if not isinstance(layer, TorchLayer):
        from zoo.hf.swapped import changes_in

        return changes_in(layer, spec, causal, number)
    causal = isinstance(layer, nn.TransformerDecoderLayer) if causal is None else causal
    mixer = mixer_like(layer.linear1, spec, layer.linear1.in_features, causal)
    return [(layer, "self_attn", TorchAdapter(mixer, layer.self_attn.batch_first))]


class TorchAdapter(nn.Module):
    """A TorchAdapter lets torch's Transformer layers call a mixer as they call `nn.MultiheadAttention`."""

    in_proj_bias = None  # this turns off the layer's fused path, which would run attention
    _qkv_same_embed_dim = False

    def __init__(self, mixer: Mixer, batch_first: bool) -> None:
        super().__init__()
        self.mixer, self.batch_first = mixer, batch_first

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """Mix `query`, and return the result with None for the attention weights.

        As in torch, a bool mask is True on what is hidden.
        """
        if key is not query or value is not query:
            raise InputError("A mixer takes one sequence, so the query, key and value must be the same tensor.")
        if need_weights:
            raise InputError("A mixer has no attention weights. Give need_weights=False.")
        x = query[None] if query.ndim == 2 else query if self.batch_first else query.transpose(0, 1)
        if is_causal and not self.mixer.causal:
            raise InputError(f"The call is causal, and the mixer reads both ways. {FOR_CAUSAL}")
        if attn_mask is not None and not is_causal:
            check_pattern(~hidden_keys(attn_mask), None, self.mixer.causal)
        y = call_with_mask(
            self.mixer, x, None if key_padding_mask is None else ~hidden_keys(key_padding_mask).view(x.shape[:2])
        )
        return y[0] if query.ndim == 2 else y if self.batch_first else y.transpose(0, 1), None
