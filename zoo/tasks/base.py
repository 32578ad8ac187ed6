"""Define the contract that every task keeps, and the registry of tasks by name."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.codecs.text import ModelText, Text
from zoo.data.codecs.tokenizers import read_tokenizer
from zoo.data.schema.schema import Schema
from zoo.data.sources.rows import ReadOptions
from zoo.data.splits import SPLITS, Sampler, Split
from zoo.data.splitting.history import History
from zoo.models.strands import BothStrands
from zoo.scoring.breakdown import Property
from zoo.scoring.objectives import OBJECTIVES, Objective
from zoo.utils.errors import InputError
from zoo.utils.registry import Constructor, Registry
from zoo.utils.seeding import generator_for, global_seed

DIGEST_TOKENS = 2**21  # of fresh examples, which stand for all in a digest

Examples = tuple[Tensor, Tensor]  # inputs and targets, one row each
Splits = Mapping[str, Examples | Batch | Split | Sampler]


@dataclass(frozen=True)
class Prior:
    """A Prior holds what a task on files takes from a stored run: the one that is opened, or that `init` names."""

    schema: Schema | None = None  # only of the run's own data
    base: Schema | None = None  # of the run that `init` names
    history: Callable[[], History] = History  # read only once the data is split

    @property
    def is_pretrained(self) -> bool:
        """Test whether the run that `init` names began as a model from the Hub."""
        return self.base is not None and isinstance(self.base.inputs, ModelText)

    def tokenized(self, inputs: Text, tokenizer: str | None) -> Text:
        """Return the codec with the base's tokenizer, or else with the one that the user has named."""
        of_base = self.base.inputs.coder.content if self.base and isinstance(self.base.inputs, Text) else None
        content = of_base or (tokenizer and read_tokenizer(tokenizer))
        kind = ModelText if self.is_pretrained else Text
        # Only a model of DNA reads text as letters. Any other tokenizer gets the text as it was written.
        base = self.base and self.base.inputs
        letters = base.letters if isinstance(base, ModelText) else inputs.letters
        return kind(letters=letters, max_length=inputs.max_length, tokenizer=content)


@dataclass(frozen=True)
class Findings:
    """Findings holds the settings of a new run that its data decides."""

    seq_len: int
    task: Mapping[str, Any] = field(default_factory=dict)  # options that were left to the data
    trainer: Mapping[str, Any] = field(default_factory=dict)  # defaults that follow the data's size


class Task(ABC):
    """All tasks subclass Task. A subclass sets `seq_len` in its constructor, whose arguments become `task.OPTION`."""

    seq_len: int  # the number of tokens that the encoder gives
    causal: bool | None = None  # the direction of every mixer; None leaves each its default
    labels: list[str] | None = None  # class names, which a run stores; `load` may set them

    # The members from here to `load`, and those after `fingerprint`, are for the built-in tasks.
    stretches_with_length = False  # whether more tokens are the same kind of example drawn out, unlike more text
    split_size_options: tuple[str, ...] = ()  # where the task draws all its examples at once
    other_preset: str | None = None  # where its options call for another preset than the one of its name
    is_annotated = False  # whether its tags come from a genome's annotation

    @abstractmethod
    def load(self, seed: int) -> Splits:
        """Return `(inputs, targets)` or `(inputs, targets, mask)` for "train", "validation" and "test".

        "train" may be a function `(count, generator)` that draws fresh examples.
        """

    @abstractmethod
    def encoder(self, dim: int) -> nn.Module:
        """Return a module from a batch of inputs to (B, L, dim)."""

    @abstractmethod
    def head(self, dim: int) -> nn.Module:
        """Return a module from (B, L, dim) to outputs, with the classes last. With masks, it takes the mask too."""

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Change a training batch, drawing only from `generator`."""
        return inputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over scored targets: cross-entropy for integers, squared error for floats."""
        return objective_for(self, targets).loss(outputs, targets)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float | None:
        """Return the accuracy of a simple rule that ignores the question: by default, the largest class."""
        return objective_for(self, targets).baseline([targets])

    def more_scores(self, split: Split, loss: float, loss_on: Callable[[Split], float]) -> dict[str, float]:
        """Return what to report of a split beside its `loss`. `loss_on` scores other examples, such as a part of it."""
        return {}

    def read(self, file: Path) -> Tensor | tuple[Tensor, Tensor]:
        """Return one input from a file, or an input and its mask, for `zoo predict`."""
        raise InputError("This run's task does not read files. Predictions need a run on records, images or audio.")

    def fingerprint(self) -> str | None:
        """Return a hash of the files behind the task. It stands in for `task.path` in a run's identity.

        Without one, a run loads the data and hashes that.
        """
        return None

    def take_prior(self, prior: Prior) -> None:  # noqa: B027 (only tasks on files need one)
        """Take what a stored run knows, before any data is read."""

    def inspect_data(self) -> Findings:
        """Read as much of the data as the settings of a new run depend on."""
        return Findings(self.seq_len)

    def data_schema(self) -> Schema | None:
        """Return how a task on files reads them. A run stores it."""
        return None

    def data_history(self) -> History | None:
        """Return what a task on files trains on and holds out, with what came before. A run stores it."""
        return None

    def data_notes(self) -> list[str]:
        """Return what the task chose, to be shown before training."""
        return []

    def stated_objective(self) -> Objective | None:
        """Return what the outputs mean. None goes by the dtype of the targets."""
        return None

    def both_strands(self) -> BothStrands | None:
        """Return how the model reads DNA on both strands, if it does."""
        return None

    def for_new_files(self, options: ReadOptions) -> ReadOptions:
        """Complete the options with which new files are read, such as by the genome of training."""
        return options

    def target_properties(self, inputs: Tensor, targets: Tensor) -> dict[str, Property]:
        """Return the properties of a batch's targets by which the accuracy is also reported."""
        return {}

    def longest_example(self) -> tuple[str, int]:
        """Return the name and the tokens of the longest example, for a model that has a limit."""
        return "An input", self.seq_len

    def padded_length(self, batch: Batch) -> int:
        """Return the number of tokens in each row of a batch."""
        return self.seq_len

    def loaded_digest(self, load: Callable[[], Mapping[str, Split | Sampler]]) -> str | None:
        """Hash the data that `fingerprint` does not cover. That of a built-in task follows from its options."""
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


def objective_for(task: Task, targets: Tensor) -> Objective:
    return task.stated_objective() or OBJECTIVES["regression" if targets.is_floating_point() else "classification"]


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
