"""Read the files of a published mixer as data: its options, its weights and its tokenizer."""

import json
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from zoo.data.codecs.tokenizers import read_tokenizer
from zoo.pretrained.hub import loading
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of
from zoo.utils.io import read_text

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # either may be in shards, which an index lists
# What transformers writes into any config. None of it changes a model's logits.
BOOKKEEPING = (
    *("_name_or_path", "architectures", "auto_map", "dtype", "model_type", "torch_dtype", "transformers_version"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type", "initializer_range"),
    *("output_attentions", "output_hidden_states", "return_dict", "use_cache"),
)


class Published(NamedTuple):
    """A Published holds a pretrained language model in the terms of our own layers."""

    mixer: dict[str, Any]
    model: dict[str, Any]
    head: str  # the value of `task.head`
    weights: dict[str, Tensor]  # by the names in `Model`
    tokenizer: str  # the content of a `tokenizer.json`, with a token for each row of the embeddings
    seq_len: int
    letters: str | None = None


class Options:
    """Options hands out a config's options. Each must be read, required or ignored, so that none goes unnoticed."""

    def __init__(self, name: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.name, self.left, self.prefix = name, dict(values), prefix

    def take(self, key: str, default: Any) -> Any:
        """Return an option's value. A null counts as absent."""
        value = self.left.pop(key, None)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if type(value) is not int or value < 1:
            raise InputError(f"The config of {self.name} needs a positive integer as {self.prefix}{key}, not {value}.")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuse any value but these, of which the first is the default."""
        if (value := self.take(key, supported[0])) not in supported:
            has = f"{self.prefix}{key}={json.dumps(value)}"
            allowed = " or ".join(map(json.dumps, supported))
            raise InputError(f"{self.name} has {has}, and our layers support only {allowed}.")

    def refuse_the_rest(self, harmless: Collection[str]) -> None:
        if unknown := [self.prefix + key for key in self.left if key not in (*harmless, *BOOKKEEPING)]:
            fix = "If that does not change the model's outputs, remove it from a copy of its config.json."
            raise InputError(f"The config of {self.name} has an unknown option: {some_of(unknown)}. {fix}")


def read_weights(name: str) -> dict[str, Tensor]:
    """Return a model's tensors in float32, by the names in its files."""
    for file in WEIGHT_FILES:
        if path := find_file(name, file):
            return _tensors_in(name, path)
        if index := find_file(name, f"{file}.index.json"):
            weights: dict[str, Tensor] = {}
            for shard in sorted(set(json.loads(read_text(index))["weight_map"].values())):
                if (path := find_file(name, shard)) is None:
                    raise InputError(f"{name} lacks {shard}, which its {index.name} lists.")
                weights |= _tensors_in(name, path)
            return weights
    raise InputError(f"{name} has no weights: neither {' nor '.join(WEIGHT_FILES)}.")


def find_file(name: str, file: str) -> Path | None:
    """Return the path of one of a model's files, which is downloaded if need be, or None if it has no such file."""
    with loading(name) as (transformers, location):
        path = transformers.utils.cached_file(location, file, _raise_exceptions_for_missing_entries=False)
    return path and Path(path)


def _tensors_in(name: str, path: Path) -> dict[str, Tensor]:
    with loading(name) as (transformers, _):
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            transformers.utils.check_torch_load_is_safe()
            try:
                stored = torch.load(path, map_location="cpu", weights_only=True)
            except (EOFError, RuntimeError, pickle.UnpicklingError):
                stored = None
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise InputError(f"The {path.name} of {name} is damaged, or holds more than tensors. Only tensors are loaded.")
    return {key: tensor.float() for key, tensor in stored.items()}


def take_head(name: str, stored: dict[str, Tensor], embeddings: Tensor, *, is_tied: bool) -> tuple[str, Tensor]:
    """Remove the head from `stored`, and return its kind and its weight. A tied head may be left out of a file."""
    weight = stored.pop("lm_head.weight", embeddings if is_tied else None)
    if weight is None:
        raise InputError(f"The weights of {name} lack lm_head.weight. Name a language model, and not a classifier.")
    return "tied" if is_tied and torch.equal(weight, embeddings) else "unbiased", weight


def renamed(name: str, stored: dict[str, Tensor], sources: Mapping[str, str]) -> dict[str, Tensor]:
    """Remove weights from `stored`, and return them by our names. `sources` maps each of ours to the file's."""
    if missing := [source for source in sources.values() if source not in stored]:
        raise InputError(f"The weights of {name} lack {some_of(missing)}.")
    return {own: stored.pop(source) for own, source in sources.items()}


def refuse_unused(name: str, stored: Mapping[str, Tensor]) -> None:
    if stored:
        raise InputError(f"{name} has weights that our layers have no place for: {some_of(sorted(stored))}.")


def own_tokenizer(name: str) -> str | None:
    """Return the content of the model's `tokenizer.json`, if it has one."""
    path = find_file(name, "tokenizer.json")
    return None if path is None else read_tokenizer(str(path))


def tokenizer_of_numbers(count: int) -> str:
    """Return a tokenizer that reads "12 7" as the tokens 12 and 7, for a model that came without one."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(count)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer.to_str()


def padded_tokenizer(name: str, content: str, rows: int) -> str:
    """Add a token for each row by which the embeddings were padded, so that the logits keep their published width."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(content)
    if (count := max(tokenizer.get_vocab().values()) + 1) > rows:
        raise InputError(f"The tokenizer of {name} has {count:,} tokens, and its embeddings only {rows:,}.")
    tokenizer.add_special_tokens([f"<|unused {number}|>" for number in range(count, rows)])
    return tokenizer.to_str()
