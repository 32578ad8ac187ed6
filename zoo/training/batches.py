"""Training batches as a function of the seed and the step, so that a resumed run needs no data state."""

from functools import lru_cache

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.seeds import generator_for
from zoo.tasks.base import SPLITS, Examples, Task


class Data:
    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed = task, seed
        self._splits = task.load(seed)
        for split in SPLITS:
            if not (split == "train" and callable(self._splits.get(split))):
                self.examples(split)

    def examples(self, split: str, most: int | None = None) -> Examples:
        """A whole split, or a fixed sample of it."""
        match self._splits.get(split):
            case (Tensor() as inputs, Tensor() as targets) if len(inputs) == len(targets) > 0:
                if most is None or most >= len(inputs):
                    return inputs, targets
                rows = _order(len(inputs), 0, -1)[:most]  # the files may be sorted by class
                return inputs[rows], targets[rows]
        name = type(self.task).__name__
        raise InputError(f"{name}.load must give {split!r}: a pair of tensors, inputs and targets, with a row each.")

    def guessing(self, split: str, most: int | None) -> dict[str, float]:
        score = self.task.guessing(*self.examples(split, most))
        return {} if score is None else {"guessing": score}

    def batch(self, step: int, size: int) -> Examples:
        generator = generator_for(self.seed, "batch", step)
        train = self._splits["train"]
        if callable(train):
            inputs, targets = train(size, generator)
        else:
            count, start = len(train[0]), step * size
            epochs = range(start // count, (start + size - 1) // count + 1)
            orders = [_order(count, self.seed, epoch)[max(start - epoch * count, 0) :][:size] for epoch in epochs]
            rows = torch.cat(orders)[:size]
            inputs, targets = train[0][rows], train[1][rows]
        return self.task.augment(inputs, generator), targets


@lru_cache(maxsize=4)
def _order(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator_for(seed, "order", epoch))
