"""Define and check the config that our models have in transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from zoo.mixers.base import SEQ_LEN
from zoo.models.backbone import MixerSpec
from zoo.utils.errors import InputError

FORMAT = 2  # format 1 had no scale of targets and no strands, which is how a config without them reads

# What users may try, and the option that does it here.
OUR_NAMES = {
    "dim": "hidden_size",
    "depth": "num_hidden_layers",
    "max_position_embeddings": "seq_len",
    "is_decoder": "causal",
    "num_attention_heads": "mixer={'name': ..., 'heads': ...}",
    "intermediate_size": "block={'mlp_ratio': ...}",
    "dropout": "block={'dropout': ...}",
}
# What transformers itself reads from a config, beside the declared fields.
READ_BY_TRANSFORMERS = {
    *("model_type", "name_or_path", "num_labels", "torch_dtype", "output_attentions", "quantization_config"),
    *("attn_implementation", "experts_implementation", "finetuning_task", "task_specific_params"),
}


class ZooConfig(PreTrainedConfig):
    """A ZooConfig describes a model made of token embeddings and a `zoo.Backbone`.

    Args:
        mixer: A registered name, a mapping with a `name` and options, or a list of those for a hybrid.
        vocab_size: The number of tokens.
        hidden_size: The width, which is `dim` elsewhere.
        num_hidden_layers: The number of blocks.
        seq_len: The usual length. It sets the time scale of implicit filters, so it must stay as in training.
        causal: The direction of the mixers that do not state their own. A causal language model needs True.
        context_length: `generate` reads at most this many of the last tokens. None is `seq_len`.
        ngrams: Each token also gets the embeddings of the n-grams of these sizes that end there.
        block: Options of `zoo.Block`, such as `mlp` and `dropout`.
        target_mean: For a regression, the mean that is added to each output, in float64.
        target_std: For a regression, the factor by which each output is multiplied before the mean is added.
        complement: For a classifier that reads both strands of DNA: each token's complement, or -1 for no base.
        mirrored: For such a classifier of tokens: each label as the other strand has it.
        tie_word_embeddings: Whether a language model's head shares the weight of the token embeddings.
        use_cache: Whether `generate` keeps the mixers' states.
        zoo_format: The version of the folder's layout.
    """

    model_type = "mixer_zoo"
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012

    mixer: MixerSpec | Sequence[MixerSpec] = "orchid"
    vocab_size: int = 256
    hidden_size: int = 64
    num_hidden_layers: int = 2
    seq_len: int = SEQ_LEN
    causal: bool = False
    context_length: int | None = None
    ngrams: Sequence[int] = ()
    block: dict[str, Any] | None = None
    target_mean: Sequence[float] = ()
    target_std: Sequence[float] = ()
    complement: Sequence[int] = ()
    mirrored: Sequence[int] = ()
    tie_word_embeddings: bool = False
    use_cache: bool = True
    zoo_format: int = FORMAT
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **options: Any) -> None:
        check_format(self.zoo_format)
        if self.transformers_version is None:  # a stored config may also hold the notes of other libraries
            for name in options:
                _check_option(name)
        for name in ("is_encoder_decoder", "chunk_size_feed_forward"):
            if getattr(self, name):
                raise InputError(f"These models do not support {name}. Leave it out.")
        super().__post_init__(**options)


def without_hub_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config without the keys by which transformers would fetch code or kernels."""
    return {key: value for key, value in config.items() if not key.endswith(("_implementation", "auto_map"))}


def check_format(stored: int) -> None:
    if stored > FORMAT:
        raise InputError(f"This model has format {stored}, and this release reads {FORMAT}. Upgrade mixer-zoo.")


def _check_option(name: str) -> None:
    """Refuse an option that transformers would store, and that nothing would read."""
    if name in OUR_NAMES:
        raise InputError(f"In a ZooConfig, {name} is called {OUR_NAMES[name]}.")
    if name not in READ_BY_TRANSFORMERS and not name.startswith("_") and not name.endswith("_token_id"):
        raise InputError(f"A ZooConfig has no option {name}. help(zoo.hf.ZooConfig) lists those that it has.")
