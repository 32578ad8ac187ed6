"""Wrap a fine-tuned model of transformers with the linear head that `zoo train` gives it."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForSequenceClassificationLoss, ForTokenClassification
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput

from zoo.hf.config import FORMAT, check_format, without_hub_code
from zoo.models.heads import mean_over_positions
from zoo.utils.errors import InputError


class FineTunedConfig(PreTrainedConfig):
    """A FineTunedConfig holds the config of the pretrained model, as `backbone`, and the labels."""

    model_type = "mixer_zoo_fine_tuned"
    sub_configs: ClassVar[dict[str, Any]] = {"backbone": AutoConfig}
    backbone: Any = None
    zoo_format: int = FORMAT

    def __post_init__(self, **options: Any) -> None:
        check_format(self.zoo_format)
        if isinstance(self.backbone, dict):
            self.backbone = AutoConfig.for_model(**without_hub_code(self.backbone))
        super().__post_init__(**options)


class FineTuned(PreTrainedModel):
    config_class = FineTunedConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: FineTunedConfig) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(config.backbone, trust_remote_code=False)
        self.classifier = nn.Linear(config.backbone.hidden_size, config.num_labels or 1)
        self.post_init()

    def _backbone(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, token_type_ids: Tensor | None, **options: Any
    ) -> Any:
        options |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **options | {"return_dict": True})


class FineTunedForTokenClassification(FineTuned):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Any = None,
        **options: Any,
    ) -> TokenClassifierOutput:
        outputs = self._backbone(input_ids, attention_mask, token_type_ids, **options)
        logits = self.classifier(outputs.last_hidden_state)
        loss: Any = None if labels is None else ForTokenClassification(logits, labels, self.config, **options)
        return TokenClassifierOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)


class FineTunedForSequenceClassification(FineTuned):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Any = None,
        **options: Any,
    ) -> SequenceClassifierOutput:
        if attention_mask is not None and attention_mask.ndim != 2:
            raise InputError("attention_mask must be (batch, length), since it also says what to average.")
        outputs = self._backbone(input_ids, attention_mask, token_type_ids, **options)
        mask = None if attention_mask is None else attention_mask.bool()
        logits = self.classifier(mean_over_positions(outputs.last_hidden_state, mask))
        loss: Any = None if labels is None else ForSequenceClassificationLoss(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=outputs.hidden_states)
