"""Convert text to tokens and back, by bytes or by subwords."""

import codecs
import hashlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from zoo.utils.errors import InputError, needs_extra
from zoo.utils.io import read_text, user_path


class Bytes:
    names = key = content = None

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and the characters at which each starts and ends, (tokens, 2)."""
        tokens = self.encode(text)
        ends = (tokens & 0xC0 != 0x80).cumsum()  # in UTF-8, those bits mark a character's later bytes
        return tokens, np.stack([ends - 1, ends], axis=1)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def decoder(self) -> Callable[[int | None], str]:
        """Return a function that takes one token at a time, or None at the end, and gives the newly complete text."""
        stream = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: stream.decode(b"", final=True) if token is None else stream.decode(bytes([token]))


def read_tokenizer(name: str) -> str:
    """Return the content of a `tokenizer.json`. `name` is that file, its folder, or a model on the Hub."""
    if find_spec("tokenizers") is None:
        raise needs_extra("task.tokenizer", "hf")
    from huggingface_hub import hf_hub_download

    path = user_path(name)
    try:
        if not path.exists():
            path = user_path(hf_hub_download(name, "tokenizer.json"))
        return Subwords(read_text(path / "tokenizer.json" if path.is_dir() else path)).inner.to_str()
    except Exception as error:  # both libraries raise plain exceptions
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"task.tokenizer: {name} is not a tokenizer.json, its folder, or a model on the Hub with one. {reason}"
        ) from error


class Subwords:
    def __init__(self, content: str) -> None:
        if find_spec("tokenizers") is None:
            raise needs_extra("A tokenizer", "hf")
        from tokenizers import Tokenizer

        self.content, self.inner = content, Tokenizer.from_str(content)
        self.inner.no_truncation()
        self.inner.no_padding()
        self.key = hashlib.sha256(self.inner.to_str().encode()).hexdigest()
        self.names = [self.inner.id_to_token(n) or "" for n in range(max(self.inner.get_vocab().values()) + 1)]

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._encoding(text).ids, np.int64)

    def with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and the characters at which each starts and ends, (tokens, 2)."""
        encoding = self._encoding(text)
        return np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def _encoding(self, text: str) -> Any:
        try:
            return self.inner.encode(text, add_special_tokens=False)
        except Exception as error:  # the library raises plain exceptions
            fix = "A model that came without a tokenizer.json reads only the numbers of tokens, as in '12 7'."
            raise InputError(f"The tokenizer cannot read {text[:40]!r}: {error}. {fix}") from error

    @property
    def unknown(self) -> int | None:
        """Return the token that stands for text outside the vocabulary, or None if there is no such token."""
        name = getattr(self.inner.model, "unk_token", None)
        return self.inner.token_to_id(name) if name else None

    def template(self, texts: int) -> list[list[int]]:
        """Return the special tokens that the tokenizer puts before, between and after one text or two."""
        word = "0" if "0" in self.names else "A"  # some know only numbers
        encoded, ended = self.inner.encode(word, word if texts == 2 else None), 0
        template: list[list[int]] = [[] for _ in range(texts + 1)]
        for token, text in zip(encoded.ids, encoded.sequence_ids, strict=True):
            if text is None:
                template[ended].append(token)
            else:
                ended = text + 1
        return template

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens, skip_special_tokens=False)

    def decoder(self) -> Callable[[int | None], str]:
        """Return a function that takes one token at a time, or None at the end, and gives the newly complete text."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return lambda token: "" if token is None else stream.step(self.inner, token) or ""
