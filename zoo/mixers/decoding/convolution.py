"""Convolve causally as the inputs come one by one, in O(log² L) a token (Oncescu et al., arXiv 2410.12982).

A prompt is one convolution, which runs on past its end and so finds what it owes to later outputs. Positions then count
from there, in blocks. Within a block, each input is added to its later outputs directly. After t inputs, let n
be the largest power of two that divides t: one convolution finds what the last n inputs owe to the next n outputs. That
counts every pair of positions once.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.mixers.decoding.history import History
from zoo.mixers.decoding.state import Derived
from zoo.ops import fft_conv

BLOCK = 32


class Filter(Derived):
    """A Filter holds taps, (B or 1, G, lags), which serve as many positions as they have lags."""

    def __init__(self, taps: Tensor) -> None:
        self.taps, self.near = taps, _by_position(taps[..., :BLOCK])

    def for_samples(self, indices: Tensor) -> "Filter":
        return self if len(self.taps) == 1 else Filter(self.taps[torch.as_tensor(indices, device=self.taps.device)])


class Online(NamedTuple):
    inputs: History = History()
    position: int = 0
    filter: Filter | None = None
    origin: int = 0  # where the last whole convolution ended
    tiles: tuple[tuple[int, Tensor], ...] = ()  # what finished blocks owe to later outputs, each from its position on
    owed: Any = None  # to the rest of the open block


def convolve(z: Tensor, taps: Tensor, state: Online | None, backend: Any) -> tuple[Tensor, Online]:
    """Return the outputs for the next inputs `z`, (B, G, n), and the new state.

    If `taps` is not the tensor of the last call, all inputs so far are convolved again.
    """
    state = Online() if state is None else state
    start, count = state.position, z.shape[2]
    if state.filter is None or state.filter.taps is not taps or count > BLOCK or start + count > taps.shape[2]:
        y, state = restart(state.inputs.then(z), taps, backend)
        return y[..., start:], state
    if count == 1:
        return _advance(z, state, backend)
    outputs = []
    for token in z.split(1, dim=2):
        y, state = _advance(token, state, backend)
        outputs.append(y)
    return torch.cat(outputs, dim=2), state


def restart(inputs: History, taps: Tensor, backend: Any) -> tuple[Tensor, Online]:
    """Convolve all inputs so far. Return their outputs, and a state that goes on as far as the taps reach."""
    inputs = inputs.joined()
    assert inputs.past is not None
    length = inputs.past.shape[2]
    y = fft_conv(F.pad(inputs.past, (0, max(taps.shape[2] - length, 0))), taps, backend=backend)
    return y[..., :length], Online(inputs, length, Filter(taps), length, ((length, y[..., length:].clone()),))


def _advance(z: Tensor, state: Online, backend: Any) -> tuple[Tensor, Online]:
    inputs, position, own_filter, origin, tiles, owed = state
    assert own_filter is not None
    if owed is None:
        inputs, done, end = inputs.joined(), position - origin, min(position + BLOCK, own_filter.taps.shape[2])
        assert inputs.past is not None
        if size := done & -done:
            tile = fft_conv(
                F.pad(inputs.past[..., -size:], (0, size)), own_filter.taps[..., : 2 * size], backend=backend
            )
            tiles = (
                *((first, old) for first, old in tiles if first + old.shape[2] > position),
                (position, tile[..., size:]),
            )
        owed, *others = (tile[..., position - first : end - first] for first, tile in tiles)
        owed = _by_position(sum(others, owed))
    count = owed.shape[2]
    y, owed = torch.addcmul(owed, own_filter.near.narrow(2, 0, count), z).split_with_sizes((1, count - 1), 2)
    return y, Online(inputs.then(z), position + 1, own_filter, origin, tiles, owed if count > 1 else None)


def _by_position(x: Tensor) -> Tensor:
    """Lay (B, G, n) out with each position's channels together, as a token's are."""
    return x.mT.contiguous().mT
