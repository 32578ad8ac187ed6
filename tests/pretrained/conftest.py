"""Tiny models of each family, with random weights, saved as the Hub has them."""

import random
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", *(f"w{number}" for number in range(35))]
ENCODER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
SIZES = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1, "pad_token_id": 0},
    "distilbert": {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 32},
    "gpt2": {"n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 3, "eos_token_id": 3},
    "llama": ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 3, "eos_token_id": 3},
    "mpnet": ENCODER,
}


def tokenizer_for(kind):
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if kind == "llama":
        inner.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A [CLS] $B", [("[CLS]", 2)])
    if kind in ("gpt2", "llama"):
        inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)  # a line end is a token
        return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="[SEP]")
    inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, **special)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Return hf:FOLDER for a family."""

    @cache
    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        shared = {"vocab_size": len(WORDS), "max_position_embeddings": 48, "initializer_range": 0.2}
        auto = transformers.AutoModelForCausalLM if kind in ("gpt2", "llama") else transformers.AutoModel
        torch.manual_seed(0)
        auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES[kind], **shared)).save_pretrained(folder)
        tokenizer_for(kind).save_pretrained(folder)
        return f"hf:{folder}"

    return saved


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A text, and pairs whose label says whether the first text has the word w0."""
    folder, draw = tmp_path_factory.mktemp("files"), random.Random(0)

    def sentence(*own):
        return " ".join([*own, *draw.choices(WORDS[6:], k=draw.randint(2, 6)), "."])

    (folder / "text.txt").write_text("".join(sentence() + "\n" for _ in range(3000)))
    rows = [f"{sentence(*['w0'] * (number % 2))},{sentence()},{number % 2}\n" for number in range(200)]
    (folder / "pairs.csv").write_text("a,b,label\n" + "".join(rows))
    return folder
