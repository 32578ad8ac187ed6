"""Define the base of the tasks whose token sequences are drawn from a seed."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from zoo.tasks.base import Examples, Splits, Task
from zoo.utils.errors import InputError, check_positive
from zoo.utils.seeding import generator_for
from zoo.utils.system import check_fits

TOKENS_PER_DRAW = 2**22  # bounds the temporaries of `sample`
MAX_FRUITLESS_DRAWS = 12  # each is twice the last


class SyntheticTask(Task):
    """A SyntheticTask generates token sequences, by a subclass's `sample`. No held-out input is drawn for training.

    Args:
        vocab: The number of distinct tokens.
        seq_len: The tokens of an example.
        train_examples: The size of a fixed training set. None draws fresh examples at every step.
        validation_examples: The size of the validation split.
        test_examples: The size of the test split.
    """

    stretches_with_length = True
    split_size_options = ("train_examples", "validation_examples", "test_examples")

    def __init__(
        self,
        *,
        vocab: int,
        seq_len: int,
        train_examples: int | None = None,
        validation_examples: int = 1000,
        test_examples: int = 2000,
    ) -> None:
        check_positive(
            vocab=vocab,
            seq_len=seq_len,
            train_examples=train_examples,
            validation_examples=validation_examples,
            test_examples=test_examples,
        )
        self.vocab, self.seq_len = vocab, seq_len
        self.sizes = {"test": test_examples, "validation": validation_examples, "train": train_examples or 0}

    @abstractmethod
    def sample(self, count: int, generator: torch.Generator) -> Examples:
        """Draw tokens and their targets, both (count, seq_len). A target of -100 is not scored."""

    def _sample_held_out(self, count: int, generator: torch.Generator) -> Examples:
        """Draw validation or test examples, for a task in which they differ from those for training."""
        return self.sample(count, generator)

    def encoder(self, dim: int) -> nn.Module:
        return nn.Embedding(self.vocab, dim)

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, self.vocab)

    def load(self, seed: int) -> Splits:
        examples = sum(self.sizes.values())
        check_fits(
            f"{examples:,} examples of {self.seq_len:,} tokens",
            24 * (examples * self.seq_len + self.vocab),
            "Lower the length, the vocabulary, or task.validation_examples and task.test_examples.",
        )
        held_out = torch.empty(0, dtype=torch.int64)
        splits = {}
        for split, size in self.sizes.items():
            if size:
                splits[split] = self._sample_unseen(size, generator_for(seed, split), held_out, split)
                held_out = torch.cat([held_out, _row_hashes(splits[split][0])])
        return {"train": lambda count, generator: self._sample_unseen(count, generator, held_out, "train"), **splits}

    def _sample_unseen(self, count: int, generator: torch.Generator, seen: Tensor, split: str) -> Examples:
        sample = self.sample if split == "train" else self._sample_held_out
        inputs, targets, missing, fruitless = [], [], count, 0
        while missing > 0:
            draw = min(missing << fruitless, max(TOKENS_PER_DRAW // max(self.seq_len, self.vocab), 1))
            tokens, answers = sample(draw, generator)
            if tokens.shape != (draw, self.seq_len) or tokens.min() < 0 or tokens.max() >= self.vocab:
                raise InputError(
                    f"{type(self).__name__}.sample must give ({draw}, {self.seq_len}) tokens from 0 to "
                    f"{self.vocab - 1}, not {tuple(tokens.shape)} from {tokens.min()} to {tokens.max()}."
                )
            unseen = (~torch.isin(_row_hashes(tokens), seen)).nonzero()[:missing, 0]
            inputs.append(tokens[unseen])
            targets.append(answers[unseen])
            missing -= len(unseen)
            fruitless = 0 if len(unseen) else fruitless + 1
            if fruitless == MAX_FRUITLESS_DRAWS:
                raise InputError(
                    "The task has too few distinct examples to keep its splits apart. "
                    "Make it larger, or lower task.validation_examples and task.test_examples."
                )
        return torch.cat(inputs), torch.cat(targets)


def most_frequent_share(answers: Tensor) -> float:
    """Return the accuracy of giving each row's most frequent token as all of its answers."""
    return int((answers == answers.mode(1, keepdim=True).values).sum()) / answers.numel()


def most_frequent_token(inputs: Tensor, among: range) -> Tensor:
    """Return each row's most frequent token among those in the range `among`, as (count, 1)."""
    counts = torch.zeros(len(inputs), max(among.stop, int(inputs.max()) + 1), dtype=torch.int64)
    counts.scatter_add_(1, inputs, torch.ones(1, 1, dtype=torch.int64).expand_as(inputs))
    return among.start + counts[:, among.start : among.stop].argmax(1, keepdim=True)


def _row_hashes(tokens: Tensor) -> Tensor:
    weights = torch.randint(2**62, tokens.shape[1:], generator=generator_for(0, "hash"))
    return (tokens * weights).sum(1)  # wraps around, as a hash should
