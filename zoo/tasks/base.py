"""The contract that every task keeps, and tasks by name."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.memory import Data, is_file
from zoo.data.splits import SPLITS, Sampler, Split
from zoo.tasks.objectives import OBJECTIVES, Objective
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.registry import Constructor, Registry
from zoo.utils.seeding import generator_for, global_seed

MAX_BATCH_TOKENS = 2**14  # of predictions
DIGEST_TOKENS = 2**21  # of fresh examples, which stand for all in a digest

Examples = tuple[Tensor, Tensor]  # inputs and targets, one row each
Splits = Mapping[str, Examples | Batch | Split | Sampler]


class Task(ABC):
    """The base of all tasks. A subclass sets `seq_len` in its constructor, whose arguments become `task.OPTION`."""

    seq_len: int  # the number of tokens that the encoder gives
    causal: bool | None = None  # the direction of every mixer; None leaves each its default
    labels: list[str] | None = None  # class names, which a run stores; `load` may set them
    _objective: Objective | None = None  # None goes by the dtype of the targets
    _stretches_with_length = False  # whether more tokens are the same kind of example drawn out, unlike more text
    _preset: str | None = None  # where its options call for another preset than the one of its name
    _inherited_tokenizer: str | None = None  # the `tokenizer.json` of the run that `init` names

    @abstractmethod
    def load(self, seed: int) -> Splits:
        """`(inputs, targets)` or `(inputs, targets, mask)` for "train", "validation" and "test".

        "train" may be a function `(count, generator)` that draws fresh examples.
        """

    @abstractmethod
    def encoder(self, dim: int) -> nn.Module:
        """From a batch of inputs to (B, L, dim)."""

    @abstractmethod
    def head(self, dim: int) -> nn.Module:
        """From (B, L, dim) to outputs, with the classes on the last axis. With masks, it takes the mask too."""

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Change a training batch, drawing only from `generator`."""
        return inputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over scored targets: cross-entropy for integers, squared error for floats."""
        return self._objective_for(targets).loss(outputs, targets)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float | None:
        """The accuracy of a simple rule that ignores the question: by default, the largest class."""
        return self._objective_for(targets).baseline([targets])

    def _objective_for(self, targets: Tensor) -> Objective:
        return self._objective or OBJECTIVES["regression" if targets.is_floating_point() else "classification"]

    def more_scores(self, split: Split, loss: float, loss_on: Callable[[Split], float]) -> dict[str, float]:
        """What to report of a split beside its `loss`. `loss_on` scores other examples, such as a part of it."""
        return {}

    def read(self, file: Path) -> Tensor | tuple[Tensor, Tensor]:
        """One input from a file, or an input and its mask, for `zoo predict`."""
        raise InputError("This run's task does not read files. Predictions need a run on records, images or audio.")

    def fingerprint(self) -> str | None:
        """A hash of the files behind the task. It stands in for `task.path` in a run's identity.

        Without one, a run loads the data and hashes that.
        """
        return None

    def _adapt(self) -> dict[str, dict[str, Any]]:
        """Settle what depends on the data, for a new run. Returns options of the task, and trainer defaults."""
        return {}

    def _state(self) -> dict[str, Any] | None:
        """What a run stores, beside the labels, to read new data as it read its own."""
        return None

    def _restore(self, state: Mapping[str, Any] | None) -> None:  # noqa: B027
        """Take that state back, in a run that is opened."""

    def _notes(self) -> Iterable[str]:
        """What the task chose, to be shown when training starts."""
        return ()

    def _read_records(self, data: Data) -> Iterator[tuple[str, Any]]:
        """Yield the id and the input of each record of a file, or of data in memory. An empty record has None."""
        if not is_file(data):
            fix = "Name files, or call the model that zoo.load returns on a tensor."
            raise InputError(f"This run's task reads no records from a {type(data).__name__}. {fix}")
        file = user_path(data)
        yield str(file), self.read(file)

    def _padded_length(self, batch: Batch) -> int:
        """The tokens in each row of a batch."""
        return self.seq_len

    def _length(self, record: Any) -> int:
        return MAX_BATCH_TOKENS  # a user's inputs go one at a time, since they may differ in shape

    def _collate(self, records: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """A batch of those inputs, and its mask."""
        if isinstance(records[0], Tensor):
            return torch.stack(list(records)), None
        inputs, masks = zip(*records, strict=True)
        return torch.stack(inputs), torch.stack(masks)

    def _digest(self, load: Callable[[], Mapping[str, Split | Sampler]]) -> str | None:
        """A hash of the data of a task without a fingerprint. A built-in task's follows from its options."""
        if type(self).__module__.startswith("zoo.") or self.fingerprint() is not None:
            return None
        digest, draws = hashlib.sha256(), max(DIGEST_TOKENS // max(self.seq_len, 128), 1)
        for split in load().values():
            with global_seed(0, "digest"):
                batches = split.batches() if isinstance(split, Split) else [split(draws, generator_for(0, "digest"))]
            for batch in batches:
                for tensor in Batch(*batch).tensors():
                    digest.update(repr((tensor.shape, tensor.dtype)).encode())
                    digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]


def load_splits(task: Task, seed: int) -> dict[str, Split | Sampler]:
    """Call `task.load`, check what it gives, and wrap its tensors as splits."""
    with global_seed(seed, "load"):
        loaded = task.load(seed)
    if task.labels is not None:
        task.labels = [str(label) for label in task.labels]
    splits: dict[str, Split | Sampler] = {}
    for name in SPLITS:
        match loaded.get(name):
            case Split() as split:
                splits[name] = split
            case (Tensor() as inputs, Tensor() as targets, *mask) if len(inputs) == len(targets) > 0:
                splits[name] = Split.in_memory(Batch(inputs, targets, *mask))
            case sampler if callable(sampler) and name == "train":
                splits[name] = sampler
            case _:
                wanted = "a pair of tensors, inputs and targets, with a row each"
                raise InputError(f"{type(task).__name__}.load must give {name!r}: {wanted}.")
    return splits


TASKS: Registry[Task] = Registry("task")


def register_task(name: str) -> Callable[[Constructor], Constructor]:
    """Decorate a `Task` subclass to make it known by `name`."""
    return TASKS.register(name)
