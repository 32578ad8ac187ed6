"""Read an encoder or a decoder of transformers."""

import inspect
import json
from typing import Any, NamedTuple

import torch

from zoo.hf import positions, swapped
from zoo.hf.config import without_hub_code
from zoo.pretrained.hub import SAFELY, loading
from zoo.pretrained.record import Pretrained
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of
from zoo.utils.seeding import global_seed

PROBE_LENGTH, ROUND_OFF = 6, 1e-4


class Transformer(NamedTuple):
    record: Pretrained
    model: Any  # without its head
    head: torch.nn.Module | None  # a decoder's, which gives the next token
    tokenizer: str  # the content of a `tokenizer.json`


def read_transformer(name: str) -> Transformer:
    with loading(name) as (transformers, location), global_seed(0, "pooler"):  # a missing pooler is drawn at random
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        _check_kind(name, config)
        causal = not _is_encoder(config, transformers)
        kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        whole, found = kind.from_pretrained(location, dtype=torch.float32, output_loading_info=True, **SAFELY)
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise InputError(f"The weights of {name} lack {some_of(missing)}.")
    model, head = whole.base_model, whole.get_output_embeddings() if causal else None
    if "input_ids" not in inspect.signature(model.forward).parameters:
        raise InputError(f"{name} does not read text.")
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer that can be stored as a tokenizer.json. Save one beside the model.")
    _check_outputs(name, whole, head)
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    has_types = getattr(config, "type_vocab_size", 1) > 1 and any(tokenizer("a", "b").get("token_type_ids", ()))
    stored = without_hub_code(json.loads(config.to_json_string(use_diff=False))) | {"_name_or_path": ""}
    record = Pretrained(name, stored, causal, special, tokenizer.sep_token_id if has_types else None, [])
    return Transformer(record, model, head, tokenizer.backend_tokenizer.to_str())


def _check_kind(name: str, config: Any) -> None:
    if (
        config.model_type.startswith("mixer_zoo")
        or hasattr(config, swapped.RECORD)
        or hasattr(config, positions.RECORD)
    ):
        raise InputError(f"{name} was written by zoo export. Name the run that it came from, without hf:.")
    if hasattr(config, "quantization_config"):
        raise InputError(f"{name} is quantised, and cannot be trained here. Name the model that it was made from.")
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise InputError(
            f"{name} has several parts. Only an encoder or a decoder alone can be used, such as BERT or GPT-2."
        )


def _is_encoder(config: Any, transformers: Any) -> bool:
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return is_masked or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


@torch.no_grad()
def _check_outputs(name: str, whole: Any, head: torch.nn.Module | None) -> None:
    """Refuse outputs of another width than the layers', and a decoder that scales or caps its logits."""
    tokens = torch.arange(PROBE_LENGTH)[None] + 4
    states = whole.base_model(tokens).last_hidden_state
    if states.shape[2] != whole.config.hidden_size:
        raise InputError(f"{name} projects its outputs to another width than its layers have, which is not supported.")
    if head is not None:
        logits, own = whole(tokens).logits, head(states)
        if logits.shape != own.shape or (logits - own).abs().max() > ROUND_OFF * logits.abs().max():
            raise InputError(f"The logits of {name} are not those of a linear head, which is not supported.")
