"""Compute the log-likelihood of some tokens under a language model, in nats."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.analysis.batched import one_by_one
from zoo.runs.model import Model
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.text import TokenTask

HEAD_ROWS = 1024  # at a time, since each has a logit for the whole vocabulary


class Passage(NamedTuple):
    """A Passage holds tokens. Those from `start` to before `end` are scored, and the others are their context."""

    tokens: np.ndarray
    start: int
    end: int


def log_likelihoods(
    model: Model, task: TokenTask, groups: Iterable[tuple[Any, Sequence[Passage]]]
) -> Iterator[tuple[Any, list[float]]]:
    """Yield each key with the log-likelihood of each of its passages. DNA's unknown base N is not scored.

    A causal model predicts each token from those before. A masked one predicts each from all others, which is the
    pseudo-log-likelihood of Salazar et al. (2020). Neither reads more than the window that it was trained on.
    """
    examples = _causal_windows if task.causal else _masked_windows

    def windows() -> Iterator[tuple[tuple[int, Any, int, int], np.ndarray | None]]:
        for number, (key, passages) in enumerate(groups):
            yield (number, key, len(passages), 0), None  # so that one with nothing to score has a result too
            for place, passage in enumerate(passages):
                yield from (((number, key, len(passages), place), window) for window in examples(passage, task))

    def summed(pairs: Tensor, mask: Tensor | None) -> Tensor:
        tokens, targets = pairs.unbind(2)
        is_scored = (targets != IGNORE_INDEX) & ~torch.isin(targets, task.gaps.to(targets.device))
        is_scored &= True if mask is None else mask
        features = model.features(tokens.contiguous(), mask)[is_scored]
        parts = zip(features.split(HEAD_ROWS), targets[is_scored].split(HEAD_ROWS), strict=True)
        own = torch.cat([F.cross_entropy(model.head(x).float(), true, reduction="none") for x, true in parts])
        return -own.new_zeros(targets.shape).masked_scatter(is_scored, own).sum(1)

    for _, results in groupby(one_by_one(model, summed, task.inputs, windows()), key=lambda pair: pair[0][0]):
        ((_, key, count, _), _), *parts = results
        totals = [0.0] * count
        for (*_, place), value in parts:
            totals[place] += float(value)
        yield key, totals


def _causal_windows(passage: Passage, task: TokenTask) -> Iterator[np.ndarray]:
    """Yield inputs beside targets, (L, 2). After the first window, each has at least half of its length as context."""
    tokens, done, size = passage.tokens, max(passage.start, 1), task.seq_len
    while done < passage.end:
        end = min(passage.end, max(size + 1, done + max(size // 2, 1)))
        first = max(end - size - 1, 0)
        targets = np.where(np.arange(first + 1, end) >= done, tokens[first + 1 : end], IGNORE_INDEX)
        yield np.stack([tokens[first : end - 1], targets], axis=1)
        done = end


def _masked_windows(passage: Passage, task: TokenTask) -> Iterator[np.ndarray]:
    """Yield inputs beside targets, (L, 2), with one token hidden as near to the middle as it can be."""
    for place in range(passage.start, passage.end):
        first = max(min(place - task.seq_len // 2, len(passage.tokens) - task.seq_len), 0)
        tokens = passage.tokens[first : first + task.seq_len]
        pairs = np.stack([tokens, np.full_like(tokens, IGNORE_INDEX)], axis=1)
        pairs[place - first] = task.vocab, passage.tokens[place]
        yield pairs
