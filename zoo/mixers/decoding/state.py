"""What a mixer carries from one chunk to the next. A state is a value: a step never changes the one it was given."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

Value = TypeVar("Value")
MIN_SPARE_LAGS = 512


class Derived:
    """A part of a state that only saves work. A step makes it again where it finds None."""

    def for_samples(self, indices: Tensor) -> "Derived | None":
        return self


class Constants(Derived):
    """What a mixer computes from its weights alone, such as its filters.

    It lives in the state and not on the module, so each sequence starts from the weights as they are then.
    """

    def __init__(self, mixer: nn.Module) -> None:
        self._owner = mixer._parameters  # it tells the mixer from a copy
        self._places = [
            (module._parameters, name)
            for module in mixer.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self._stamp = self._current_stamp()
        self.values: dict[Hashable, Any] = {}

    def holds_for(self, mixer: nn.Module) -> bool:
        return self._owner is mixer._parameters and self._stamp == self._current_stamp()

    def _current_stamp(self) -> tuple[bool, list[int] | None]:
        """Return what changes when a weight is changed in place, or when gradients are turned on or off."""
        try:
            versions = [weights[name]._version for weights, name in self._places]  # type: ignore[union-attr]
        except (RuntimeError, KeyError):  # a weight that was made in inference mode has none, and pruning renames one
            versions = None
        return torch.is_grad_enabled(), versions


class Cache(NamedTuple):
    """What a mixer's `step` returns as its state. Every tensor in it has the batch as its first axis."""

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
    """A state that goes through a module's call, which replaces it. Hooks then see the output that they expect."""

    def __init__(self, state: Any) -> None:
        self.state = state


class Chunk:
    """One step of one mixer: where it starts, what the last step left, and what this one leaves."""

    def __init__(self, start: int, before: dict[Hashable, Any], constants: Constants) -> None:
        self.start, self.before, self.constants = start, before, constants
        self.after: dict[Hashable, Any] = {}


def constant(chunk: Chunk | None, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, which reads only weights. While a sequence is decoded, it runs once."""
    if chunk is None:
        return compute()
    if key not in chunk.constants.values:
        chunk.constants.values[key] = compute()
    return chunk.constants.values[key]


def constant_taps(chunk: Chunk | None, key: Hashable, length: int, compute: Callable[[int], Tensor]) -> Tensor:
    """Return `compute(lags)` for enough lags. While decoding, that is more than are needed yet, so the taps last."""
    if chunk is None:
        return compute(length)
    taps, needed = chunk.constants.values.get(key), chunk.start + length
    if taps is None or taps.shape[-1] < needed:
        taps = chunk.constants.values[key] = compute(needed + max(needed // 2, MIN_SPARE_LAGS))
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
