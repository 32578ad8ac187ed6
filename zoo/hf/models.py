"""Models for transformers, around `zoo.Backbone`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    MaskedLMOutput,
    SequenceClassifierOutput,
)
from transformers.utils import can_return_tuple

from zoo.hf.cache import cache_layer
from zoo.hf.config import ZooConfig
from zoo.mixers.layers.masking import zero_padding
from zoo.models import Backbone
from zoo.models.encoders import TextEncoder
from zoo.models.heads import mean_over_positions
from zoo.ops.shapes import as_bool_mask
from zoo.tasks.objectives import IGNORE_INDEX
from zoo.utils.errors import InputError


class ZooPreTrainedModel(PreTrainedModel):
    config: ZooConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True

    def post_init(self) -> None:
        """A module that has real weights keeps those of its constructor."""
        for module in self.modules():
            if not any(tensor.is_meta for tensor in _own_tensors(module).values()):
                vars(module)["_is_hf_initialized"] = True
        super().post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Reset the tensors that a checkpoint lacked, such as those of a new head, and no others."""
        tensors = _own_tensors(module)
        missing = {name: tensor for name, tensor in tensors.items() if not getattr(tensor, "_is_hf_initialized", False)}
        if not missing or any(tensor.is_meta for tensor in missing.values()):
            return
        loaded = {name: tensor.clone() for name, tensor in tensors.items() if name not in missing}
        for tensor in missing.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
        for name, tensor in _own_tensors(module).items():
            if name in loaded:
                tensor.copy_(loaded[name])
            elif tensor.isnan().any():
                raise InputError(f"{type(module).__name__}.{name} is not stored, and no reset_parameters sets it.")


class ZooModel(ZooPreTrainedModel):
    """From tokens to the backbone's output, which is zero on padding."""

    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.gradient_checkpointing = False
        self.embeddings = TextEncoder(config.hidden_size, config.vocab_size - 1, config.ngrams, dropout=0)
        self.backbone = Backbone(
            config.mixer,
            dim=config.hidden_size,
            depth=config.num_hidden_layers,
            seq_len=config.seq_len,
            causal=config.causal,
            **(config.block or {}),
        )
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.tokens

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings.tokens = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **unused: Any,
    ) -> BaseModelOutputWithPast:
        """Packed sequences are told by `seq_idx`, or without a mask by `position_ids` that start again at 0."""
        cache = unused.get("past_key_values") if cache is None else cache  # its name in peft and in older programs
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if seq_idx is None and position_ids is not None and attention_mask is None and cache is None:
            seq_idx = (position_ids == 0).cumsum(1)
        if self.config.ngrams and (input_ids is None or cache is not None or seq_idx is not None):
            raise InputError("A model with n-gram embeddings needs input_ids, with no cache and no packing.")
        if cache is not None and seq_idx is not None:
            raise InputError("Packed sequences cannot be decoded. Pad them on the left, or give use_cache=False.")
        x, mask = self._embed(input_ids, inputs_embeds, attention_mask, is_chunk=cache is not None)
        seq_idx = None if seq_idx is None else seq_idx.expand(len(x), -1)

        hidden_states = []
        for index, block in enumerate(self.backbone.blocks):
            hidden_states.append(x)
            if cache is not None:
                x = cache_layer(cache, index).step(block, x, mask)
            elif self.gradient_checkpointing and self.training:
                x = self._gradient_checkpointing_func(_call_block, block, x, mask, seq_idx)
            else:
                x = block(x, mask, seq_idx=seq_idx)
        x = zero_padding(self.backbone.norm(x), mask)
        wants_all = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        return BaseModelOutputWithPast(
            last_hidden_state=x, cache=cache, hidden_states=(*hidden_states, x) if wants_all else None
        )

    def _embed(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, mask: Tensor | None, *, is_chunk: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The backbone's input and mask. The mask of a chunk comes with that of the tokens before it."""
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise InputError("Give either input_ids or inputs_embeds.")
        if not inputs.shape[1]:
            raise InputError("The input has no tokens. Give a text that is not empty.")
        if is_chunk and mask is not None:
            mask = None if mask.all() else mask[:, -inputs.shape[1] :]
        mask = as_bool_mask(inputs, mask, "attention_mask")
        if inputs_embeds is not None:
            return inputs_embeds, mask
        return self.embeddings(inputs if mask is None else inputs * mask), mask  # an n-gram starts from zeros


class ZooLanguageModel(ZooPreTrainedModel):
    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.model = ZooModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _loss(self, logits: Tensor, labels: Tensor | None, is_scored: Tensor | None, options: dict[str, Any]) -> Any:
        if labels is None:
            return None
        labels = labels if is_scored is None else labels.masked_fill(is_scored == 0, IGNORE_INDEX)
        return self.loss_function(logits, labels, logits.shape[-1], **options)


class ZooForMaskedLM(ZooLanguageModel):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> MaskedLMOutput:
        outputs = self.model(input_ids, attention_mask, **options)
        logits = self.lm_head(outputs.last_hidden_state)
        return MaskedLMOutput(
            loss=self._loss(logits, labels, attention_mask, options), logits=logits, hidden_states=outputs.hidden_states
        )


class ZooForCausalLM(ZooLanguageModel, GenerationMixin):
    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        if not all(block.get_submodule("mixer").causal for block in self.model.backbone.blocks):
            raise InputError("A causal language model needs causal=True in every mixer, or it would read its targets.")
        if config.ngrams:
            raise InputError("A causal language model cannot have n-gram embeddings.")

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        outputs = self.model(
            input_ids, attention_mask, inputs_embeds=inputs_embeds, cache=cache, use_cache=use_cache, **options
        )
        logits = self.lm_head(outputs.last_hidden_state[:, -logits_to_keep:])
        is_scored = None
        if labels is not None and attention_mask is not None:  # no token is predicted from padding
            is_scored = (attention_mask * attention_mask.roll(1, 1))[:, -labels.shape[1] :]
        return CausalLMOutputWithPast(
            loss=self._loss(logits, labels, is_scored, options),
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
        )

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Past `context_length`, start afresh from that many tokens: training has set no filter tap beyond it."""
        window, mask = self.config.context_length or self.config.seq_len, kwargs.get("attention_mask")
        if (input_ids if mask is None else mask).shape[1] > window:
            if input_ids.shape[1] < window:
                raise InputError(f"To generate past the context_length of {window}, give all tokens as input_ids.")
            if kwargs.get("cache") is not None:
                kwargs["cache"].reset()
            input_ids = input_ids[:, -window:]
            kwargs |= {"attention_mask": None if mask is None else mask[:, -window:], "next_sequence_length": None}
        kwargs.pop("position_ids", None)
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)


class ZooForSequenceClassification(ZooPreTrainedModel):
    """A linear layer on the mean over real positions."""

    accepts_loss_kwargs = False  # its loss is a mean, which `Trainer` must divide among microbatches itself

    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.model = ZooModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels or 0)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        if options.get("seq_idx") is not None or (options.get("position_ids") is not None and attention_mask is None):
            raise InputError("A classifier takes a sequence in each row. Pad the batch, and give attention_mask.")
        outputs = self.model(input_ids, attention_mask, **options)
        mask = None if attention_mask is None else attention_mask.bool()
        logits = self.classifier(mean_over_positions(outputs.last_hidden_state, mask))
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _call_block(block: nn.Module, x: Tensor, mask: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    return block(x, mask, seq_idx=seq_idx)
