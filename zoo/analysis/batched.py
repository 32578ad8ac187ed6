"""Run a model on a stream of records, in batches of similar lengths, and keep the results in the stream's order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from zoo.data.splits import by_length
from zoo.models.strands import Compute
from zoo.ops.precision import upcast
from zoo.runs.model import Model
from zoo.tasks.reading import MAX_BATCH_TOKENS

CHUNK_RECORDS, CHUNK_TOKENS = 2048, 2**20  # the most that are sorted by length together

Key = TypeVar("Key")


class Collator(Protocol):
    def length(self, record: Any, /) -> int: ...

    def collate(self, records: Sequence[Any], /) -> tuple[Tensor, Tensor | None]: ...


@torch.no_grad()
def in_chunks(
    model: Model, compute: Compute, collator: Collator, records: Iterable[tuple[Key, Any]]
) -> Iterator[list[tuple[Key, Tensor | None]]]:
    """Yield the keys of some records at a time, each with its result on the CPU. A record that is None gets None."""
    for chunk in _chunks(records, collator.length):
        filled = [place for place, (_, record) in enumerate(chunk) if record is not None]
        rows: list[Tensor | None] = [None] * len(chunk)
        for batch in by_length(torch.tensor([collator.length(chunk[place][1]) for place in filled]), MAX_BATCH_TOKENS):
            places = [filled[index] for index in batch.tolist()]
            inputs, mask = collator.collate([chunk[place][1] for place in places])
            with _in_eval_mode(model):
                results = upcast(
                    compute(inputs.to(model.device), None if mask is None else mask.to(model.device))
                ).cpu()
            own = list(results)
            if mask is not None and results.ndim > 2 and results.shape[:2] == mask.shape:  # an output at each position
                own = [row[real] for row, real in zip(results, mask, strict=True)]
            for place, result in zip(places, own, strict=True):
                rows[place] = result
        yield [(key, row) for (key, _), row in zip(chunk, rows, strict=True)]


def one_by_one(
    model: Model, compute: Compute, collator: Collator, records: Iterable[tuple[Key, Any]]
) -> Iterator[tuple[Key, Any]]:
    """Yield each key with its result, as `in_chunks` computes them."""
    return (pair for chunk in in_chunks(model, compute, collator, records) for pair in chunk)


def _chunks(records: Iterable[tuple[Key, Any]], length: Callable[[Any], int]) -> Iterator[list[tuple[Key, Any]]]:
    chunk, tokens = [], 0
    for key, record in records:
        chunk.append((key, record))
        tokens += 0 if record is None else length(record)
        if len(chunk) == CHUNK_RECORDS or tokens >= CHUNK_TOKENS:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


@contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    """Turn dropout off in a model that its user is training, and on again afterwards."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
