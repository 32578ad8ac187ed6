"""Put a mixer in the place of the self-attention of a model of transformers, and record it in the model's config."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from zoo.hf.cache import cache_layer, refuse_prefix
from zoo.hf.inputs import refuse_unsupported
from zoo.mixers import Mixer
from zoo.mixers.base import call_with_mask
from zoo.models.attention_masks import check_pattern, hidden_keys, require
from zoo.models.swapping import BERT, Change, apply_changes, attention_of, family_of, mixer_like
from zoo.utils.errors import InputError

RECORD = "zoo_mixers"  # the config's field, which maps a layer's number to the name and options of its mixer


def changes_in(module: Any, spec: dict[str, Any], causal: bool | None, place: int | str) -> list[Change]:
    """Build what replaces the self-attention in a layer. `place` is the layer's number, if it has no `layer_idx`."""
    old, family = attention_of(module), family_of(module)
    assert family is not None
    if causal not in (None, old.is_causal):
        raise InputError(f"This model has causal={old.is_causal}, which its mixer keeps. Leave causal out.")
    norm = next(part for part in module.modules() if type(part).__name__.endswith("Norm"))
    mixer = mixer_like(norm, spec, old.config.hidden_size, old.is_causal)
    if not any(weight.is_meta for weight in mixer.parameters()):
        for part in mixer.modules():  # or a model that is built around this one would draw its weights anew
            vars(part)["_is_hf_initialized"] = True
    elif unstored := dict(mixer.named_buffers()).keys() - mixer.state_dict().keys():
        raise InputError(f"{type(mixer).__name__}.{min(unstored)} is not stored. Make it a persistent buffer.")
    number, dropout = int(getattr(old, "layer_idx", place)), getattr(old.config, "resid_pdrop", 0)
    adapter = TransformersAdapter(mixer, spec, old.config, number, dropout)
    if family is BERT:  # its projection lies outside its attention, and a mixer has its own
        return [(module, family.attention, adapter), (module.output, "dense", nn.Identity())]
    return [(module, family.attention, adapter)]


def record_mixers(model: nn.Module) -> None:
    """Note each mixer in the model's config, which is copied first, since other models may share it."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = deepcopy(config, copies)
    # Each model around a layer gets the record, since a layer of an encoder-decoder holds a config that is not saved.
    for owner in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        record = {
            str(layer.layer_idx): layer.spec
            for layer in owner.modules()
            if isinstance(layer, TransformersAdapter) and type(layer.config) is type(owner.config)
        }
        if record:
            setattr(owner.config, RECORD, record)


def restore_mixer(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Put in the mixer that a layer's config records, as the layer joins its parent. Other modules stay as they are."""
    old = attention_of(module)
    if old is None or isinstance(old, TransformersAdapter) or not hasattr(getattr(old, "config", None), RECORD):
        return
    if spec := getattr(old.config, RECORD).get(str(getattr(old, "layer_idx", name))):
        apply_changes(changes_in(module, spec, None, name))


class TransformersAdapter(nn.Module):
    """A TransformersAdapter lets a model of transformers call a mixer as it calls its self-attention."""

    def __init__(self, mixer: Mixer, spec: dict[str, Any], config: Any, layer_idx: int, dropout: float) -> None:
        super().__init__()
        self.mixer, self.spec, self.dropout = mixer, spec, nn.Dropout(dropout)
        self.config, self.layer_idx, self.is_causal = config, layer_idx, mixer.causal

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        refuse_unsupported({"output_attentions": options.get("output_attentions")})
        cache = getattr(options.get("cache"), "self_attention_cache", options.get("cache"))
        if cache is not None and not self.mixer.causal:
            refuse_prefix(cache, self.layer_idx)
        mask = self._padding_mask(attention_mask, hidden_states.shape[1])
        if mask is not None:
            mask = mask.expand(hidden_states.shape[0], -1)
        elif "flash" in str(self.config._attn_implementation) and options.get("position_ids") is not None:
            require((options["position_ids"].diff() > 0).all(), "A swapped model cannot take packed sequences.")
        if cache is None or not self.mixer.causal:
            return self.dropout(call_with_mask(self.mixer, hidden_states, mask)), None
        layer = cache_layer(cache, self.layer_idx)
        return self.dropout(layer.step(self.mixer, hidden_states, mask)), None

    def _padding_mask(self, attention_mask: Tensor | None, count: int) -> Tensor | None:
        """Return the padding mask of the last `count` tokens, (B, count).

        The model's own `attention_mask` is (B, keys) or (B, 1, queries or 1, keys).
        """
        if attention_mask is None:
            return None
        if not isinstance(attention_mask, Tensor):
            raise InputError("A mixer cannot read the masks of flex attention. Use attn_implementation='sdpa'.")
        if attention_mask.ndim == 2:
            return attention_mask[:, -count:].bool()
        seen = ~hidden_keys(attention_mask) if attention_mask.is_floating_point() else attention_mask.bool()
        if seen.shape[2] == 1 and not self.mixer.causal:  # all queries see the same keys
            return seen[:, 0, 0, -count:]
        seen = seen[:, 0, :, -count:].expand(-1, count, -1)
        real = seen.diagonal(dim1=1, dim2=2)
        check_pattern(seen, real, self.mixer.causal)
        return real
