"""Make each training batch from only the seed and the step, so that a resumed run needs no data state."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from zoo.data.batch import Batch
from zoo.data.splits import Sampler, Split
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for, seed_globals

POOL_BATCHES = 16  # sorted together. More would pad less, but lengths may go with classes


@dataclass(frozen=True)
class TrainingBatches(Dataset[Batch]):
    """TrainingBatches maps a step to one process's share of that step's batch."""

    train: Split | Sampler
    augment: Callable[[Tensor, torch.Generator], Tensor]
    seed: int
    size: int
    rank: int = 0
    world_size: int = 1

    def __getitem__(self, step: int) -> Batch:
        seed_globals(self.seed, "data", step)  # users' code may draw from them
        generator = generator_for(self.seed, "batch", step)
        own = shard_for_rank(self.size, self.rank, self.world_size)
        rows = own if len(own) else torch.tensor([0])
        if isinstance(self.train, Split):
            batch = self.train.get(self._indices(step, self.train)[rows])
        else:
            batch = Batch(*self.train(self.size, generator))
            own = shard_for_rank(
                batch.size, self.rank, self.world_size
            )  # it may draw more examples of a shorter length
            batch = batch.select(own if len(own) else rows)
        if self.rank:  # or every process would augment alike
            generator = generator_for(self.seed, "batch", step, self.rank)
        # A process with no examples still owes the others its gradients. It gets an input without a target.
        return Batch(self.augment(batch.inputs, generator), batch.targets[: len(own)], batch.mask)

    def _indices(self, step: int, split: Split) -> Tensor:
        """Return the indices of a step's examples. A batch may span the end of one epoch and the start of the next."""
        start, count = step * self.size, len(split)
        if split.lengths is not None:
            epoch, place = divmod(step, math.ceil(count / self.size))
            return _grouped_by_length(split, self.size, self.seed, epoch)[place]
        epochs = range(start // count, (start + self.size - 1) // count + 1)
        orders = [_order(count, self.seed, epoch)[max(start - epoch * count, 0) :][: self.size] for epoch in epochs]
        return torch.cat(orders)[: self.size]


def in_order(batches: TrainingBatches, steps: range, workers: int) -> Generator[Batch, None, None]:
    """Yield the batches of these steps in order, prepared ahead by `workers` processes."""
    if workers and "fork" not in multiprocessing.get_all_start_methods():  # a plugin's task cannot be sent to one
        raise InputError("trainer.workers needs a system that can fork, such as Linux. Leave it out.")
    yield from DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=workers > 0 and torch.cuda.is_initialized(),
        worker_init_fn=_ignore_signals,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),
    )


def _ignore_signals(worker: int) -> None:
    """Make a worker ignore SIGINT and SIGTERM, which a terminal or a scheduler sends to every process of a job.

    The trainer saves first, and then stops its workers.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def shard_for_rank(count: int, rank: int, world_size: int) -> Tensor:
    """Return the indices that one process gets. Each goes to exactly one process, and shares differ by one at most."""
    return torch.arange(count).tensor_split(world_size)[rank]


@lru_cache(maxsize=4)
def _order(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator_for(seed, "order", epoch))


@lru_cache(maxsize=2)
def _grouped_by_length(split: Split, size: int, seed: int, epoch: int) -> Tensor:
    """Return an epoch's batches as indices, (steps, size), with examples of similar length in each batch.

    The epoch is filled up to whole batches by repeating its first examples.
    """
    assert split.lengths is not None
    steps = math.ceil(len(split) / size)
    order = _order(len(split), seed, epoch)[torch.arange(steps * size) % len(split)]
    pools = [pool[split.lengths[pool].argsort(stable=True)] for pool in order.split(POOL_BATCHES * size)]
    return torch.cat(pools).view(steps, size)[torch.randperm(steps, generator=generator_for(seed, "batches", epoch))]
