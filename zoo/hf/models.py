"""Wrap `zoo.Backbone` in models for transformers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    MaskedLMOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import can_return_tuple

from zoo.hf.cache import cache_layer
from zoo.hf.config import ZooConfig
from zoo.hf.inputs import padding_mask, refuse_unsupported, sequences_by_ends, sequences_by_positions
from zoo.hf.window import fresh_window
from zoo.models import Backbone, Block
from zoo.models.encoders import TextEncoder
from zoo.models.heads import mean_over_positions
from zoo.models.strands import BothStrands
from zoo.ops.precision import upcast
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.utils.errors import InputError


class ZooPreTrainedModel(PreTrainedModel):
    config: ZooConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True

    def post_init(self) -> None:
        """Finish building the model. A module whose weights are not on the meta device keeps its constructor's."""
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
    """A ZooModel maps tokens to the backbone's output, which is zero on padding."""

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
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        **others: Any,
    ) -> BaseModelOutputWithPast:
        """Run the backbone. Packed sequences are told by `seq_idx`, `cu_seq_lens_q` or `position_ids`."""
        if cache is None:
            cache = others.pop("past_key_values", None)  # its name in peft
        if others.get("output_attentions") is None:
            others["output_attentions"] = self.config.output_attentions
        refuse_unsupported(others)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        x, mask = self._embed(input_ids, inputs_embeds, attention_mask, is_chunk=cache is not None)
        if seq_idx is None and cu_seq_lens_q is not None:
            seq_idx = sequences_by_ends(x, cu_seq_lens_q, cu_seq_lens_k)
        if seq_idx is None and position_ids is not None:
            seq_idx = sequences_by_positions(position_ids, mask)
        if self.config.ngrams and (input_ids is None or cache is not None or seq_idx is not None):
            raise InputError("A model with n-gram embeddings needs input_ids, with no cache and no packing.")
        if cache is not None and seq_idx is not None:
            raise InputError("Packed sequences cannot be decoded. Pad them on the left, or give use_cache=False.")
        seq_idx = None if seq_idx is None else seq_idx.expand(len(x), -1)
        wants_all = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        hidden_states = []

        def call(index: int, block: Block, x: Tensor) -> Tensor:
            if wants_all:
                hidden_states.append(x)
            if cache is not None:
                return cache_layer(cache, index).step(block, x, mask)
            if self.gradient_checkpointing and self.training:
                return self._gradient_checkpointing_func(_call_block, block, x, mask, seq_idx)
            return _call_block(block, x, mask, seq_idx)

        x = self.backbone.run_blocks(x, mask, call)
        return BaseModelOutputWithPast(
            last_hidden_state=x, cache=cache, hidden_states=(*hidden_states, x) if wants_all else None
        )

    def _embed(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, mask: Tensor | None, *, is_chunk: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the backbone's input and mask."""
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise InputError("Give either input_ids or inputs_embeds.")
        if not inputs.shape[1]:
            raise InputError("The input has no tokens. Give a text that is not empty.")
        mask = padding_mask(inputs, mask, is_chunk=is_chunk)
        if inputs_embeds is not None:
            return inputs_embeds, mask
        return self.embeddings(inputs if mask is None else inputs * mask), mask  # an n-gram starts from zeros


# Each head names `position_ids`, `seq_idx` and `inputs_embeds`, since Trainer drops the columns that it does not name.


class ZooLanguageModel(ZooPreTrainedModel):
    _tied_weights_keys = {"lm_head.weight": "model.embeddings.tokens.weight"}  # noqa: RUF012

    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.model = ZooModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()


class ZooForMaskedLM(ZooLanguageModel):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> MaskedLMOutput:
        outputs = self.model(input_ids, attention_mask, position_ids, seq_idx, inputs_embeds, **options)
        logits = self.lm_head(outputs.last_hidden_state)
        loss = None if labels is None else _token_loss(logits, labels, attention_mask, options)
        return MaskedLMOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)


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
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        """Predict each next token. `logits_to_keep` is a number of last positions, or a tensor of positions."""
        targets = options.pop("shift_labels", None)
        outputs = self.model(
            input_ids, attention_mask, position_ids, seq_idx, inputs_embeds, cache, use_cache, **options
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(outputs.last_hidden_state[:, kept]), None
        if targets is None and labels is not None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        if targets is not None:
            is_scored = None
            if attention_mask is not None:  # no token is predicted from padding, and no padding is predicted
                is_scored = (attention_mask * F.pad(attention_mask[:, 1:], (0, 1), value=1))[:, -targets.shape[1] :]
            loss = _token_loss(logits, targets, is_scored, options)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=outputs.cache, hidden_states=outputs.hidden_states
        )

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Choose the tokens of the next call. Past `context_length`, the state starts afresh now and then."""
        mask, cache, positions = kwargs.get("attention_mask"), kwargs.get("cache"), kwargs.pop("position_ids", None)
        is_first = kwargs.get("is_first_iteration")
        if is_first and cache is not None and cache.is_compileable:
            raise InputError("A mixer needs the default DynamicCache, not a static one. Remove cache_implementation.")
        if is_first and positions is not None:
            real = None if mask is None else mask[:, -positions.shape[1] :].bool()
            if sequences_by_positions(positions, real) is not None:
                raise InputError("Packed sequences cannot be continued. Give each a row, and pad them on the left.")

        given = inputs_embeds if is_first and inputs_embeds is not None else input_ids
        new = kwargs.get("next_sequence_length") or given.shape[1]
        length = (input_ids if mask is None else mask).shape[1]
        may_lack_start = inputs_embeds is not None or not kwargs.get("next_sequence_length")
        if mask is None and may_lack_start:
            length = max(length, new + (0 if cache is None else cache.get_seq_length()))
        window = self.config.context_length or self.config.seq_len
        if fresh := fresh_window(length, new, mask, window):
            if input_ids.shape[1] < length:
                raise InputError(
                    f"To generate past the context_length of {window}, give all tokens at once as input_ids."
                )
            if cache is not None:
                cache.reset()
            width, kwargs["attention_mask"] = fresh
            input_ids, inputs_embeds, kwargs["next_sequence_length"] = input_ids[:, -width:], None, None
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)


class ZooClassifier(ZooPreTrainedModel):
    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.model = ZooModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels or 0)
        self.post_init()

    def _classify(
        self, read_out: Callable[[Tensor], Tensor], input_ids: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, Any]:
        """Return the logits, from both strands if the config says so, and the hidden states of the first call."""
        hidden_states = []

        def logits_of(tokens: Tensor | None, _: Tensor | None = None) -> Tensor:
            outputs = self.model(tokens, **arguments)
            hidden_states.append(outputs.hidden_states)
            return self.classifier(read_out(outputs.last_hidden_state))

        if not self.config.complement:
            return logits_of(input_ids), hidden_states[0]
        if input_ids is None or any(
            arguments.get(name) is not None for name in ("position_ids", "seq_idx", "cu_seq_lens_q")
        ):
            raise InputError("A model that reads both strands needs input_ids, with one sequence in each row.")
        strands = BothStrands(self.config.complement, self.config.mirrored).to(input_ids.device).train(self.training)
        return strands(
            logits_of, input_ids, padding_mask(input_ids, arguments["attention_mask"], is_chunk=False)
        ), hidden_states[0]


class ZooForSequenceClassification(ZooClassifier):
    """This model classifies a sequence, or regresses on it, by a linear layer on the mean over real positions."""

    accepts_loss_kwargs = False  # its loss is a mean, which `Trainer` must divide among microbatches itself

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        mask = None if attention_mask is None else attention_mask.bool()
        if seq_idx is None and position_ids is not None:
            seq_idx = sequences_by_positions(position_ids, mask)
        if seq_idx is not None or options.get("cu_seq_lens_q") is not None:
            raise InputError("A classifier takes a sequence in each row. Pad the batch, and give attention_mask.")
        options |= {"attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        logits, hidden_states = self._classify(lambda x: mean_over_positions(x, mask), input_ids, **options)
        if self.config.problem_type == "regression" and len(self.config.target_mean) == logits.shape[1]:
            logits = logits.to(torch.float32 if logits.is_mps else torch.float64)  # a target may lie far from zero
            logits = logits * logits.new_tensor(self.config.target_std) + logits.new_tensor(self.config.target_mean)
            labels = None if labels is None else labels.to(logits)
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=hidden_states)


class ZooForTokenClassification(ZooClassifier):
    """A linear layer gives each token a class. Padding and the label -100 are not scored."""

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_idx: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> TokenClassifierOutput:
        if labels is not None and self.config.problem_type not in (None, "single_label_classification"):
            raise InputError(f"Each token has one class. Give problem_type=None, not {self.config.problem_type}.")
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "seq_idx": seq_idx}
        logits, hidden_states = self._classify(lambda x: x, input_ids, inputs_embeds=inputs_embeds, **given, **options)
        loss = None if labels is None else _token_loss(logits, labels, attention_mask, options)
        return TokenClassifierOutput(loss=loss, logits=logits, hidden_states=hidden_states)


def _token_loss(logits: Tensor, targets: Tensor, is_scored: Tensor | None, options: dict[str, Any]) -> Any:
    """Return the mean cross-entropy of the scored tokens, or under Trainer this microbatch's share of it."""
    targets = targets.to(logits.device)
    scored = targets if is_scored is None else targets.masked_fill(is_scored.to(logits.device) == 0, IGNORE_INDEX)
    total = F.cross_entropy(upcast(logits).flatten(0, 1), scored.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")
    mean = total / (scored != IGNORE_INDEX).sum().clamp(min=1)
    if (in_batch := options.get("num_items_in_batch")) is None:
        return mean
    # Trainer counts labels without the mask, so the share is counted in the same way.
    return mean * (targets != IGNORE_INDEX).sum() / torch.as_tensor(in_batch, device=mean.device).clamp(min=1)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _call_block(block: nn.Module, x: Tensor, mask: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    return block(x, mask, seq_idx=seq_idx)
