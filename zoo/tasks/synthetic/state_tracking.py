"""Generate examples of state tracking (Grazzi et al., arXiv 2411.12537).

Each target is the product of all group elements so far.

    inputs    1 0 1 1 0
    targets   1 1 0 1 1

A short input can be memorised, so train short and test long: `zoo eval RUN task.length=256`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from zoo.scoring.breakdown import Property
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask
from zoo.utils.errors import InputError, check_positive

MAX_ITEMS = 6  # whose permutations are 720 tokens


class StateTracking(SyntheticTask):
    """A StateTracking task has a target at every position, which depends on every token up to there."""

    stretches_with_length = False  # a longer input has more steps of the same size

    def __init__(self, *, vocab: int, length: int, **sizes: Any) -> None:
        check_positive(length=length)
        super().__init__(vocab=vocab, seq_len=length, **sizes)

    def target_properties(self, inputs: Tensor, targets: Tensor) -> dict[str, Property]:
        return {"position": Property(1 + torch.arange(self.seq_len), in_ranges=True)}


@register_task("parity")
class Parity(StateTracking):
    """Say at each position whether the ones so far are odd in number. Needs no download.

    Args:
        length: The bits of an example.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, length: int = 32, **sizes: Any) -> None:
        super().__init__(vocab=2, length=length, **sizes)

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        bits = torch.randint(2, (count, self.seq_len), generator=generator)
        return bits, bits.cumsum(1) % 2


@register_task("permutations")
class Permutations(StateTracking):
    """Name at each position the order of some items after all shuffles so far. Needs no download.

    Args:
        items: The items that are shuffled, from 2 to 6. Each of their permutations is a token, in lexicographic order.
        moved: The most items that one shuffle moves: 2 gives only swaps. None allows every permutation.
        length: The shuffles of an example.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, items: int = 3, moved: int | None = None, length: int = 32, **sizes: Any) -> None:
        if not 2 <= items <= MAX_ITEMS:
            raise InputError(f"items must be from 2 to {MAX_ITEMS}, as each permutation is a token, not {items}.")
        if moved is not None and moved < 2:
            raise InputError(f"moved must be at least 2, which is a swap, not {moved}.")
        orders = torch.tensor(list(itertools.permutations(range(items))))
        super().__init__(vocab=len(orders), length=length, **sizes)
        self.shuffles = ((orders != torch.arange(items)).sum(1) <= (moved or items)).nonzero()[:, 0]
        self.products = _multiplication_table(orders)

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        inputs = self.shuffles[torch.randint(len(self.shuffles), (count, self.seq_len), generator=generator)]
        targets, span = inputs.clone(), 1
        while span < self.seq_len:  # each target is the product of the last `span` inputs
            targets[:, span:] = self.products[targets[:, :-span], targets[:, span:]]
            span *= 2
        return inputs, targets


def _multiplication_table(orders: Tensor) -> Tensor:
    """Return at [a, b] the number of `orders[a][orders[b]]`, which is shuffle b after shuffle a."""
    items = orders.shape[1]
    place_values = items ** torch.arange(items).flip(0)
    return torch.searchsorted(orders @ place_values, orders[:, orders] @ place_values)
