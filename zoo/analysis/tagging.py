"""Tag new records. A long record is read in overlapping windows, whose probabilities are blended."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from zoo.analysis.batched import one_by_one
from zoo.data.codecs.base import MAX_LENGTH, InputCodec
from zoo.data.codecs.tags import Tags
from zoo.data.codecs.text import Text
from zoo.data.schema.schema import Roles
from zoo.data.sources.formats.genomes.annotated import NO_FEATURE, unknown_bases
from zoo.data.sources.rows import Row
from zoo.runs.model import Model
from zoo.utils.errors import InputError

OVERLAP = 4  # neighbouring windows share at least one part in this many


class Tokens(NamedTuple):
    """Tokens stands for a record whose tokens need not all be in memory."""

    key: Any
    size: int
    fetch: Callable[[slice], np.ndarray]


def tagged_rows(
    model: Model, inputs: InputCodec, tags: Tags, rows: Iterable[tuple[str, Row, Roles]]
) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield the id of each record, and its probabilities, (positions, tags), or None if it is empty."""

    def as_tokens(number: int, name: str, row: Row, roles: Roles) -> Tokens:
        (array, _), firsts = inputs.positions(row, roles.input, tags.by_word)
        if row.is_continuation or (len(array) > MAX_LENGTH and not tags.window):
            raise InputError(f"{row.where} is too long for a table. Add out=FILE.bed, or split it.")
        gaps: np.ndarray | list[int] = []
        if isinstance(inputs, Text) and has_no_tag_for_n(model, inputs):
            gaps = unknown_bases(inputs.text_in(row, roles.input))
        return Tokens((number, name, firsts, gaps), len(array), array.__getitem__)

    records = (as_tokens(number, *named) for number, named in enumerate(rows))
    for _, own in groupby(probabilities(model, inputs, tags.window, records), key=lambda part: part[0][0]):
        ((_, name, firsts, gaps), *_), _, parts = zip(*own, strict=True)
        probs = np.concatenate(parts)[firsts] if len(firsts) else None
        if probs is not None and len(gaps):
            probs[gaps] = [tag == NO_FEATURE for tag in tags.names]
        yield name, probs


def probabilities(
    model: Model, inputs: InputCodec, window: int | None, records: Iterable[Tokens]
) -> Iterator[tuple[Any, int, np.ndarray]]:
    """Yield each record's key, a start, and the probabilities of the tokens from there on, until all have theirs."""

    def windows() -> Iterator[tuple[tuple[Any, int, int], np.ndarray | None]]:
        for key, size, fetch in records:
            starts = window_starts(size, window or max(size, 1))
            for start, following in zip(starts, [*starts[1:], size], strict=True):
                yield (key, start, following), fetch(slice(start, start + (window or size))) if size else None

    shared = np.empty((0, 0))  # the weighted sums over the tokens that later windows read too
    for (key, start, following), own in one_by_one(model, partial(_softmax, model), inputs, windows()):
        sums = shared if own is None else own.numpy() * _weights(len(own))
        if len(shared):
            sums[: len(shared)] += shared
        done, shared = np.split(sums, [following - start])
        yield key, start, done / done.sum(1, keepdims=True)


def window_starts(size: int, window: int) -> Sequence[int]:
    """Spread windows evenly over a record. They lie the same from either end, so both strands get one result."""
    if size <= window:
        return [0]
    last = size - window
    gaps = -(-last // max(window - window // OVERLAP, 1)) | 1  # with an even number of windows, none is in the middle
    first_half = [-(-number * last // gaps) for number in range((gaps + 1) // 2)]
    return sorted({*first_half, *(last - start for start in first_half)})


def has_no_tag_for_n(model: Model, inputs: Text) -> bool:
    """Test whether the run learned from an annotation of DNA, which leaves the unknown base N out."""
    return model.task.is_annotated and inputs.letters == "dna"


def _softmax(model: Model, inputs: Tensor, mask: Tensor | None) -> Tensor:
    return model.outputs(inputs, mask).float().softmax(-1)


@lru_cache(maxsize=8)
def _weights(length: int) -> np.ndarray:
    """Weigh each token by its distance from the window's nearer end, (length, 1). It has more context inside."""
    places = np.arange(1.0, length + 1)
    return np.minimum(places, places[::-1])[:, None]
