"""Define the state that a mixer carries from one chunk to the next.

A step never changes the state that it was given.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map

Value = TypeVar("Value")
MIN_SPARE_LAGS = 512


class Derived:
    """A Derived is a part of a state that only saves work. A step computes it again where it finds None."""

    def for_samples(self, indices: Tensor) -> "Derived | None":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leave it out of a copy or a pickle, which would else hold the mixer's weights."""
        return type(None), ()


class Constants(Derived):
    """Constants caches what a mixer computes from its weights alone, such as filters, and detects changed weights.

    It lives in the state and not on the module, so each sequence starts from the weights as they are then.
    """

    def __init__(self, mixer: nn.Module) -> None:
        self._owner = mixer._parameters  # its identity distinguishes the mixer from a copy
        self._weights = [module._parameters for module in mixer.modules() if module._parameters]
        self._steps = _optimizer_steps()
        self._stamp = self._current_stamp()
        self.values: dict[Hashable, Any] = {}

    def holds_for(self, mixer: nn.Module) -> bool:
        return self._owner is mixer._parameters and self._stamp == self._current_stamp()

    def with_value(self, key: Hashable, value: Any) -> "Constants":
        """Return a copy that has one more value. A checkpoint repeats a step, and must find its state as it was."""
        other = Constants.__new__(Constants)
        vars(other).update(vars(self), values=self.values | {key: value})
        return other

    def _current_stamp(self) -> tuple[object, ...]:
        weights = [weight for own in self._weights for weight in own.values() if weight is not None]
        try:
            versions = [weight._version for weight in weights]
        except RuntimeError:  # a weight that was made in inference mode has none
            versions = []
        is_tracked = torch.is_grad_enabled() and [weight.requires_grad for weight in weights]
        return is_tracked, self._steps[0], list(map(id, weights)), versions


@cache
def _optimizer_steps() -> list[int]:
    """Start counting the steps of all optimizers, since a fused one changes weights and not their versions."""
    steps = [0]

    def count(*_: object) -> None:
        steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


class Cache(NamedTuple):
    """A Cache is the state that a mixer's `step` returns. Every tensor in it has the batch as its first axis."""

    mixer_type: str  # a description and not the instance, so that a copy of the mixer can go on from it
    position: int
    samples: Tensor  # (B, 0, D), which gives the shape that the next chunk must have
    carried: dict[Hashable, Any]
    constants: Constants | None = None

    def reorder(self, indices: Tensor) -> "Cache":
        """Return the state of these samples, which may repeat, as in a beam search."""
        return select_samples(self, indices)

    def detach(self) -> "Cache":
        """Return the same state without its autograd history, as for truncated backpropagation through time."""
        return detached(self)


class Slot:
    """A Slot carries a state through a module's call, which replaces `state`.

    Hooks then see the output that they expect.
    """

    def __init__(self, state: Any) -> None:
        self.state = state


class Chunk:
    """A Chunk holds one step of one mixer: where it starts, the state `before` it, and the state `after` it."""

    def __init__(self, start: int, before: dict[Hashable, Any], constants: Constants, is_fresh: bool) -> None:
        self.start, self.before, self.constants = start, before, constants
        self.is_fresh = is_fresh  # then nothing that was derived from the weights still holds
        self.after: dict[Hashable, Any] = {}


def constant(chunk: Chunk | None, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, which reads only weights. While a sequence is decoded, it runs once."""
    if chunk is None:
        return compute()
    if key not in chunk.constants.values:
        value = compute()
        chunk.constants = chunk.constants.with_value(key, value)
    return chunk.constants.values[key]


def constant_taps(chunk: Chunk | None, key: Hashable, length: int, compute: Callable[[int], Tensor]) -> Tensor:
    """Return `compute(lags)` for enough lags. While decoding, that is more than are needed yet, so the taps last."""
    if chunk is None:
        return compute(length)
    taps, needed = chunk.constants.values.get(key), chunk.start + length
    if taps is None or taps.shape[-1] < needed:
        taps = compute(needed + max(needed // 2, MIN_SPARE_LAGS))
        chunk.constants = chunk.constants.with_value(key, taps)
    return taps


def select_samples(state: Any, indices: Tensor) -> Any:
    """Index the first axis of every tensor in nested tuples, lists and dicts."""

    def select(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf[torch.as_tensor(indices, device=leaf.device)]
        return leaf.for_samples(indices) if isinstance(leaf, Derived) else leaf

    return tree_map(select, state)


def detached(state: Any) -> Any:
    """Detach every tensor. What was derived from the weights is dropped, so their gradients flow in the next step."""
    return tree_map(
        lambda leaf: None if isinstance(leaf, Derived) else leaf.detach() if isinstance(leaf, Tensor) else leaf, state
    )
