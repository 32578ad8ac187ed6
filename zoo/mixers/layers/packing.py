"""Run a layer on packed sequences, which lie end to end in the rows of a batch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.utils.errors import InputError


def per_sequence(layer: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor | None, seq_idx: Tensor) -> Tensor:
    """Apply `layer(x, mask)` to each sequence alone. A new one starts wherever `seq_idx`, (B, L), changes.

    Sequences within a factor of two in length share a padded batch, so padding at most doubles the work.
    """
    if seq_idx.is_floating_point() or seq_idx.dtype == torch.bool or seq_idx.shape != x.shape[:2]:
        raise InputError(
            f"seq_idx must be an integer tensor of shape {tuple(x.shape[:2])}, which rises where a sequence starts, "
            f"not {seq_idx.dtype} {tuple(seq_idx.shape)}."
        )
    tokens, seq_idx = x.flatten(0, 1), seq_idx.cpu()  # the shapes below depend on its values
    starts = F.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True).flatten().nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(tokens)], device="cpu"))
    octaves = lengths.log2().ceil()

    outputs, sources = [], []
    for octave in octaves.unique():
        members = octaves == octave
        offsets = torch.arange(int(lengths[members].max()), device="cpu")
        inside = offsets < lengths[members, None]  # (sequences, longest)
        rows = (starts[members, None] + offsets).where(inside, 0)
        own_rows, own_mask = rows.to(x.device), inside.to(x.device)
        if mask is not None:
            own_mask = own_mask & mask.flatten()[own_rows]
        outputs.append(layer(tokens[own_rows], own_mask).flatten(0, 1))
        sources.append(rows.where(inside, len(tokens)).flatten())  # padding sorts last
    order = torch.cat(sources).argsort()[: len(tokens)]
    return torch.cat(outputs)[order.to(x.device)].unflatten(0, x.shape[:2])
