"""Register our models with the Auto classes of transformers, when this package is imported."""

from importlib.util import find_spec

from zoo.utils.errors import needs_extra

if find_spec("transformers") is None:
    raise needs_extra("zoo.hf", "hf")

import transformers
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.versions import require_version

require_version("transformers>=5.25", "zoo.hf needs a newer transformers: pip install --upgrade transformers")

from zoo.hf.config import ZooConfig  # noqa: E402
from zoo.hf.fine_tuned import FineTunedConfig, FineTunedForSequenceClassification, FineTunedForTokenClassification  # noqa: E402
from zoo.hf.models import (  # noqa: E402
    ZooForCausalLM,
    ZooForMaskedLM,
    ZooForSequenceClassification,
    ZooForTokenClassification,
    ZooModel,
)
from zoo.hf.positions import restore_positions  # noqa: E402
from zoo.hf.swapped import restore_mixer  # noqa: E402
from zoo.hf.tokenizer import ZooTokenizer  # noqa: E402
from zoo.models.weight_decay import parameter_groups  # noqa: E402

__all__ = [
    "ZooConfig",
    "ZooForCausalLM",
    "ZooForMaskedLM",
    "ZooForSequenceClassification",
    "ZooForTokenClassification",
    "ZooModel",
    "parameter_groups",
]

transformers.AutoConfig.register(ZooConfig.model_type, ZooConfig)
transformers.AutoTokenizer.register(ZooConfig, ZooTokenizer)
transformers.AutoModel.register(ZooConfig, ZooModel)
transformers.AutoModelForMaskedLM.register(ZooConfig, ZooForMaskedLM)
transformers.AutoModelForCausalLM.register(ZooConfig, ZooForCausalLM)
transformers.AutoModelForSequenceClassification.register(ZooConfig, ZooForSequenceClassification)
transformers.AutoModelForTokenClassification.register(ZooConfig, ZooForTokenClassification)
transformers.AutoConfig.register(FineTunedConfig.model_type, FineTunedConfig)
transformers.AutoModelForSequenceClassification.register(FineTunedConfig, FineTunedForSequenceClassification)
transformers.AutoModelForTokenClassification.register(FineTunedConfig, FineTunedForTokenClassification)

# With label smoothing, Trainer shifts the labels only for the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[ZooConfig.model_type] = ZooForCausalLM.__name__

# A model from `replace_attention` keeps its class, whose constructor builds attention.
register_module_module_registration_hook(restore_mixer)
register_module_module_registration_hook(restore_positions)
