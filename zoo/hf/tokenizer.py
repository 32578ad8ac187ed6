"""Build a tokenizer for transformers that gives the tokens which a run was trained on."""

import string
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from zoo.data.codecs.text import ModelText, Text

Kind = Literal["classifier", "lm", "mlm"]


class ZooTokenizer(PreTrainedTokenizerFast):
    """A ZooTokenizer joins two texts by a line end before tokenizing and cutting, as a run on two columns does."""

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if isinstance(text, str) and isinstance(text_pair, str):
            text, text_pair = f"{text.strip()}\n{text_pair.strip()}", None
        elif text_pair is not None and not options.get("is_split_into_words"):
            text, text_pair = [f"{a.strip()}\n{b.strip()}" for a, b in zip(text, text_pair, strict=True)], None
        return super()._encode_plus(text, text_pair, **options)


def build_tokenizer(inputs: Text, kind: Kind, *, has_lines: bool) -> PreTrainedTokenizerFast:
    """Build a run's tokenizer. Its own tokens come first, then a mask token (except for `lm`), then a padding token.

    With `has_lines`, a line end between letters separates two columns or records, and is kept.
    """
    tokenizer, joins_pairs = _reading_as_the_run(inputs, kind, has_lines)
    roles, prefix = ["pad"] if kind == "lm" else ["mask", "pad"], "zoo:" if kind == "classifier" else ""
    special = {f"{role}_token": _unused_name(prefix + role, tokenizer) for role in roles}  # a text may hold "<pad>"
    tokenizer.add_special_tokens(list(special.values()))
    limit = {} if inputs.max_length is None else {"model_max_length": inputs.max_length}
    return (ZooTokenizer if joins_pairs else PreTrainedTokenizerFast)(
        tokenizer_object=tokenizer,
        padding_side="left" if kind == "lm" else "right",
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **special,
        **limit,
    )


def _of_bytes() -> Tokenizer:
    """Build a tokenizer in which a token's number is its byte."""
    tokenizer = Tokenizer(models.BPE({symbol: byte for byte, symbol in bytes_to_unicode().items()}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _normalisers(letters: str | None, is_classifier: bool, has_lines: bool) -> list[normalizers.Normalizer]:
    """Return the normalisers that clean text as `Text.normalised` does.

    Only a classifier strips its text, since stripping would also take the spaces around a mask token.
    """
    if letters:
        replacements = {letter: letter.upper() for letter in string.ascii_lowercase} | (
            {"U": "T"} if letters == "dna" else {}
        )
        spaces = Regex(r"[^\S\n]" if has_lines else r"\s")
        return [normalizers.Replace(spaces, ""), *(normalizers.Replace(*pair) for pair in replacements.items())]
    cleaning = [normalizers.Replace(Regex(r"\r\n?"), "\n"), normalizers.NFC()]
    return [*cleaning, normalizers.Replace("\xa0", " "), normalizers.Strip()] if is_classifier else cleaning


def _unused_name(role: str, tokenizer: Tokenizer) -> str:
    """Return a name such as `<mask>` that the tokenizer lacks, since its own mask token was never the run's."""
    name = f"<{role}>"
    while tokenizer.token_to_id(name) is not None:
        name = f"<{name}>"
    return name


def pretrained_tokenizer(
    inputs: Text, kind: Kind, special_tokens: dict[str, str], *, has_lines: bool, has_types: bool, limit: int | None
) -> PreTrainedTokenizerFast:
    """Return the tokenizer that a run took from a transformer. Without a padding token, it pads with `eos_token`."""
    tokenizer, joins_pairs = _reading_as_the_run(inputs, kind, has_lines)
    names, limit = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"], inputs.max_length or limit
    options: dict[str, Any] = {"pad_token": special_tokens.get("eos_token")} | special_tokens
    options |= {"model_input_names": names} | ({"model_max_length": limit} if limit else {})
    options["padding_side"] = "left" if kind == "lm" else "right"
    return (ZooTokenizer if joins_pairs else PreTrainedTokenizerFast)(tokenizer_object=tokenizer, **options)


def _reading_as_the_run(inputs: Text, kind: Kind, has_lines: bool) -> tuple[Tokenizer, bool]:
    """Return a tokenizer that cleans and marks text as the run does, and whether a line end must join a pair."""
    tokenizer = _of_bytes() if inputs.tokenizer is None else Tokenizer.from_str(inputs.tokenizer)
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence(_normalisers(inputs.letters, kind == "classifier", has_lines) + own)
    marks = inputs.template(texts=2) if isinstance(inputs, ModelText) else [[]]
    has_marks = any(marks) if kind == "classifier" else bool(marks[0])  # a prompt must not get a closing [SEP]
    if not has_marks:
        line_end = {"id": "line", "ids": (ids := inputs.coder.encode("\n").tolist()), "tokens": ["\n"] * len(ids)}
        tokenizer.post_processor = processors.TemplateProcessing("$A", "$A line $B", [line_end])
    return tokenizer, has_lines and kind == "classifier" and not has_marks
