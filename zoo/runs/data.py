"""Training batches as a function of the seed and the step, so that a resumed run needs no data state."""

from functools import lru_cache

import torch
from torch import Tensor

from zoo.data.splits import SPLITS
from zoo.tasks.base import Examples, Task
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for, global_seed


class Data:
    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed = task, seed
        with global_seed(seed, "load"):
            self._splits = task.load(seed)
        if task.labels is not None:
            task.labels = [str(label) for label in task.labels]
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

    def about(self, split: str, most: int | None) -> dict[str, float]:
        """What stands beside a split's scores."""
        examples = self.examples(split, most)
        score = self.task.guessing(*examples)
        return {"examples": len(examples[0])} | ({} if score is None else {"guessing": float(score)})

    def describe(self) -> str:
        train = self._splits["train"]
        sizes = [f"{len(self.examples(split)[0]):,} {split}" for split in SPLITS[callable(train) :]]
        labels = self.task.labels or []
        classes = f"; classes: {', '.join(labels[:12])}{', …' * (len(labels) > 12)}" * (0 < len(labels) <= 200)
        return f"Examples: {'fresh ones to train on, ' * callable(train)}{', '.join(sizes)}{classes}"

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
