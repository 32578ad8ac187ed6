"""Define what a run stores of the transformer that it began from, so that the run opens without the Hub."""

from typing import Any, NamedTuple


class Pretrained(NamedTuple):
    name: str  # such as hf:google-bert/bert-base-uncased
    config: dict[str, Any]  # as in its `config.json`
    causal: bool
    special_tokens: dict[str, str]  # such as {"pad_token": "[PAD]"}
    separator: int | None  # the token after which the second text of a pair has a token type of its own
    layers: list[int]  # those whose attention the run's mixer replaces
    positions: int | None = None  # if no attention is left: how many of the position embeddings are used
