"""Grow tensors along their third axis, without a copy for each token and without changing an earlier state."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.mixers.decoding.state import Derived

MIN_ROOM, MAX_RECENT = 256, 32


class Room(Derived):
    """A Room holds a buffer that starts with a tensor and has spare space after it.

    Only the first state that continues from that tensor gets the buffer.
    """

    def __init__(self, buffer: Tensor) -> None:
        self._free = [buffer]

    def take(self) -> Tensor | None:
        try:
            return self._free.pop()  # one step, so that two threads cannot both get it
        except IndexError:
            return None

    def for_samples(self, indices: Tensor) -> None:
        return None


def extend(past: Tensor | None, room: Room | None, new: Tensor) -> tuple[Tensor, Room | None]:
    """Return `new` after `past`, and the room after that. Under autograd, nothing is written in place."""
    past = new[:, :, :0] if past is None else past
    if torch.is_grad_enabled():
        return torch.cat([past, new], dim=2), None
    start, size, buffer = past.shape[2], past.shape[2] + new.shape[2], None if room is None else room.take()
    is_writable = buffer is not None and (torch.is_inference_mode_enabled() or not buffer.is_inference())
    if buffer is None or not is_writable or buffer.shape[2] < size or buffer.dtype != new.dtype:
        buffer = new.new_empty(*new.shape[:2], size + max(size // 2, MIN_ROOM), *new.shape[3:])
        buffer.narrow(2, 0, start).copy_(past)
    buffer.narrow(2, start, size - start).copy_(new)
    return buffer.narrow(2, 0, size), Room(buffer)


def from_position(first: int, whole: Tensor, room: Room | None) -> tuple[Tensor, Room | None]:
    """Drop the positions before `first` from what `extend` has just returned."""
    if not first:
        return whole, room
    buffer = None if room is None else room.take()
    return whole[:, :, first:], None if buffer is None else Room(buffer[:, :, first:])


class History(NamedTuple):
    """A History holds every position of a signal so far, (B, G, ·).

    The latest chunks wait in `recent`, so that adding a token costs no tensor op.
    """

    past: Tensor | None = None
    room: Room | None = None
    recent: tuple[Tensor, ...] = ()

    def then(self, chunk: Tensor) -> "History":
        history = History(self.past, self.room, (*self.recent, chunk))
        return history if len(history.recent) < MAX_RECENT and chunk.shape[2] == 1 else history.joined()

    def joined(self) -> "History":
        """Return the same history with all of it in `past`."""
        if not self.recent:
            return self
        return History(*extend(self.past, self.room, torch.cat(self.recent, dim=2)))
