"""Generate examples of ListOps, as in Long Range Arena. The target is the value of nested operators on digits.

    [MAX 2 9 [MIN 4 7 ] 0 ]   ->   9

The digits come first in the vocabulary, then MIN, MAX, MED and SUM, the closing bracket and the padding. The median is
rounded down, and the sum is modulo 10. Many trees grow together, a level at a time, and those of a fitting
length are kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.models.heads import MeanHead
from zoo.tasks.base import Examples, Splits, register_task
from zoo.tasks.synthetic.base import SyntheticTask
from zoo.utils.errors import InputError

DIGITS, OPERATORS, CLOSE, PADDING = 10, 4, 14, 15
OPERATOR_CHANCE = 0.25
TREES_PER_EXAMPLE = 16  # most are too short or too long
TOKENS_PER_DRAW = 2**21
MAX_FRUITLESS_TREES = 20_000


class Level(NamedTuple):
    """A Level holds the nodes at one depth of all trees. An operator's arguments lie side by side in the next level."""

    tree: Tensor
    token: Tensor
    arguments: Tensor  # 0 for a digit

    def parents(self) -> Tensor:
        """Return the place of the operator of each node in the next level."""
        return torch.repeat_interleave(self.arguments)


@register_task("listops")
class ListOps(SyntheticTask):
    """Work out nested minima, maxima, medians and sums of digits. Needs no download.

    Args:
        length: An example has fewer tokens than this, and more than a quarter as many. Long Range Arena has 2000.
        depth: The most levels of an expression, with its digits.
        arguments: The most arguments of an operator. The least is 2.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    causal = False
    stretches_with_length = False  # a longer expression has more parts of the same size

    def __init__(self, *, length: int = 128, depth: int = 10, arguments: int = 10, **sizes: Any) -> None:
        if length < 5:
            raise InputError(f"length must be at least 5, as the shortest expression has 4 tokens, not {length}.")
        for name, value in (("depth", depth), ("arguments", arguments)):
            if value < 2:
                raise InputError(f"{name} must be at least 2 (an operator on two digits), not {value}.")
        super().__init__(vocab=PADDING + 1, seq_len=length, **sizes)
        self.depth, self.arguments = depth, arguments

    def head(self, dim: int) -> nn.Module:
        return MeanHead(dim, DIGITS)

    def load(self, seed: int) -> Splits:
        def masked(split: Any) -> Any:
            if callable(split):
                return lambda count, generator: masked(split(count, generator))
            return Batch(split[0], split[1], split[0] != PADDING)

        return {name: masked(split) for name, split in super().load(seed).items()}

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        inputs, targets, missing, fruitless = [], [], count, 0
        while missing > 0:
            trees = min(max(TREES_PER_EXAMPLE * missing, fruitless), max(TOKENS_PER_DRAW // self.seq_len, 1))
            levels, fits = self._grow(trees, generator)
            kept = fits.nonzero()[:missing, 0]
            levels = _select(levels, kept)
            values, sizes = _evaluate(levels)
            inputs.append(_write(levels, sizes, self.seq_len))
            targets.append(values)
            missing, fruitless = missing - len(kept), 0 if len(kept) else fruitless + trees
            if fruitless > MAX_FRUITLESS_TREES:
                raise InputError(
                    f"With depth={self.depth} and arguments={self.arguments}, hardly any expression has over "
                    f"{self.seq_len // 4:,} tokens. Raise task.depth or task.arguments, or lower task.length."
                )
        return torch.cat(inputs), torch.cat(targets)

    def _grow(self, trees: int, generator: torch.Generator) -> tuple[list[Level], Tensor]:
        """Return the levels from the roots down, and whether each tree has a fitting length."""
        levels, tree, lengths = [], torch.arange(trees), torch.ones(trees, dtype=torch.int64)
        for depth in range(1, self.depth + 1):
            chance = 0 if depth == self.depth else 1 if depth == 1 else OPERATOR_CHANCE
            operators = (torch.rand(len(tree), generator=generator) < chance).nonzero()[:, 0]
            operators = operators[lengths[tree[operators]] < self.seq_len]  # the other trees are too long already
            token, arguments = torch.randint(DIGITS, tree.shape, generator=generator), torch.zeros_like(tree)
            token[operators] = DIGITS + torch.randint(OPERATORS, operators.shape, generator=generator)
            arguments[operators] = counts = torch.randint(2, self.arguments + 1, operators.shape, generator=generator)
            levels.append(Level(tree, token, arguments))
            if not len(operators):
                break
            lengths.index_add_(0, tree[operators], counts + 1)  # with the closing bracket
            tree = tree[operators].repeat_interleave(counts)
        return levels, (self.seq_len // 4 < lengths) & (lengths < self.seq_len)


def _select(levels: list[Level], kept: Tensor) -> list[Level]:
    """Return the levels of some trees, which are numbered anew."""
    number = torch.full_like(levels[0].tree, -1).index_put_((kept,), torch.arange(len(kept)))
    selected = []
    for tree, token, arguments in levels:
        nodes = (number[tree] >= 0).nonzero()[:, 0]
        selected.append(Level(number[tree[nodes]], token[nodes], arguments[nodes]))
    return selected


def _evaluate(levels: list[Level]) -> tuple[Tensor, list[Tensor]]:
    """Return the value of each tree, and for each level the tokens that each node takes up."""
    values, sizes = levels[-1].token, [torch.ones_like(levels[-1].token)]
    for level in reversed(levels[:-1]):
        parents, is_operator, nodes = level.parents(), level.arguments > 0, len(level.token)
        counts = torch.bincount(DIGITS * parents + values, minlength=DIGITS * nodes).view(nodes, DIGITS)
        results = _all_results(counts[is_operator]).gather(1, level.token[is_operator, None] - DIGITS)
        values = level.token.masked_scatter(is_operator, results)
        sizes.insert(0, (1 + is_operator.long()).index_add_(0, parents, sizes[0]))
    return values, sizes


def _all_results(counts: Tensor) -> Tensor:
    """Return MIN, MAX, MED and SUM, (operators, 4), from how often each digit is an argument, (operators, 10)."""
    up_to = counts.cumsum(1)
    total = up_to[:, -1:]
    ranks = torch.cat([torch.zeros_like(total), total - 1, (total - 1) // 2, total // 2], dim=1)
    least, most, lower, upper = torch.searchsorted(up_to, ranks, right=True).unbind(1)
    return torch.stack([least, most, (lower + upper) // 2, counts @ torch.arange(DIGITS) % DIGITS], dim=1)


def _write(levels: list[Level], sizes: list[Tensor], length: int) -> Tensor:
    """Return the tokens of each tree, padded on the right."""
    parents = levels[0].tree
    tokens, first_argument = torch.full((len(parents), length), PADDING), torch.zeros_like(parents)
    for level, size in zip(levels, sizes, strict=True):
        before = size.cumsum(0) - size
        start = first_argument[parents] + before - before[torch.searchsorted(parents, parents)]
        tokens[level.tree, start + size - 1] = CLOSE  # a digit then takes its own place back
        tokens[level.tree, start] = level.token
        parents, first_argument = level.parents(), start + 1
    return tokens
