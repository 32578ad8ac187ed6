"""Compute the exact singular values of the blocks that cross cuts, and count them by entropy or by tolerance."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ess.errors import AuditError
from ess.operators import Dense, Operator, StateSpace
from ess.operators.base import Direction
from ess.spectra.cuts import CutTable, as_table, crossing, real_spans, tokens_around
from ess.spectra.qr import STRETCHES_AT_ONCE, state_factors

MEMORY = 2**30  # the default budget, in bytes
BYTES_PER_NUMBER = 32  # a float64, the temporaries that build it, and the SVD's copy
CUTS_AT_ONCE = 256  # of a recurrence; more would leave the cache


class Spectra(NamedTuple):
    """A Spectra holds the singular values, (channels, cuts, ·), for one sample and some of its channels and cuts."""

    sample: int
    channels: slice  # into the channels that were asked for
    cuts: list[int]  # indices into the cuts that were asked for
    values: Tensor
    state_values: Tensor | None  # of the map from the past to the state, for a recurrence


def entropy_count(values: Tensor) -> Tensor:
    """Return `exp(-Σ p ln p)` with `p = σ / Σσ` along the last axis, or 0 for a zero block."""
    total = values.sum(-1, keepdim=True)
    return torch.where(total[..., 0] > 0, torch.special.entr(values / total).sum(-1).exp(), 0)


def tolerance_count(values: Tensor, tol: float, relative: bool) -> Tensor:
    """Count the values that exceed `tol`, or `tol` times the largest if `relative`. They must come largest first."""
    return (values > (tol * values[..., :1] if relative else tol)).sum(-1).to(values.dtype)


def samples_of(op: Operator, cuts: CutTable) -> Iterator[tuple[int, Operator, list[int], list[int]]]:
    """Yield each sample's number, its operator, and the cuts inside it, both as indices and as its own positions."""
    (before, after), table = tokens_around(op, cuts), as_table(op, cuts)
    for sample in range(op.batch):
        if inside := (before[sample] * after[sample]).nonzero()[:, 0].tolist():
            part, start = op.sample(sample)
            yield sample, part, inside, (table[sample, inside] - start).tolist()


def exact_spectra(
    op: Operator,
    cuts: CutTable,
    direction: Direction,
    *,
    channels: list[int],
    memory: int = MEMORY,
    window: int | None = None,
    with_state: bool = False,
) -> Iterator[Spectra]:
    """Yield the singular values at the cuts, a few channels at a time so as to stay within `memory`.

    A `window` keeps only that many positions on each side of a cut.
    """
    for sample, whole, inside, own_cuts in samples_of(op, cuts):
        (span,) = real_spans(whole)
        size = bytes_per_channel(whole, own_cuts, direction, window, span)
        if size > memory:
            raise AuditError(
                f"An exact spectrum at length {op.length:,} needs {size / 1e6:,.1f} MB, and the budget is "
                f"{memory / 1e6:,.1f} MB. Raise memory, choose cuts near the ends, or let ess.audit pick a method."
            )
        # `precise` copies all of a channel's tensors, which for a plain matrix is far more than a small block.
        copied = BYTES_PER_NUMBER * whole.length**2 // 2 if isinstance(whole, Dense) else 0
        at_once = max(memory // max(size, copied), 1)
        for first in range(0, len(channels), at_once):
            some = slice(first, first + at_once)
            part = whole.channels(channels[some]).precise()
            if isinstance(part, StateSpace):
                factors = state_factors(part, own_cuts, direction)
                for start in range(0, len(inside), CUTS_AT_ONCE):
                    piece = slice(start, start + CUTS_AT_ONCE)
                    state, readout = (checked_finite(torch.stack(side[piece], dim=1)) for side in factors)
                    state_values = torch.linalg.svdvals(state) if with_state else None
                    yield Spectra(sample, some, inside[piece], torch.linalg.svdvals(readout @ state.mT), state_values)
                continue
            reach = part.reach if window is None else window
            spans_all = reach is None or reach >= part.length - 1
            if (
                len(inside) > 8
                and spans_all
                and 2 * (span[1] - span[0]) > part.length
                and part.groups * part.length**2 * BYTES_PER_NUMBER <= memory
            ):
                part = Dense(part.dense())  # build it once, and slice it for every cut
            for index, cut in zip(inside, own_cuts, strict=True):
                block = checked_finite(part.block(*crossing(span[1], cut, direction, reach, span[0]))[0])
                tall = block if block.shape[-2] >= block.shape[-1] else block.mT  # LAPACK's faster way round
                yield Spectra(sample, some, [index], torch.linalg.svdvals(tall)[:, None], None)


def bytes_per_channel(
    op: Operator, cuts: list[int], direction: Direction, window: int | None, span: tuple[int, int]
) -> int:
    if isinstance(op, StateSpace):
        matrices = len(cuts) + (0 if op.is_diagonal else 2 * min(op.length, STRETCHES_AT_ONCE))
        matrices += op.length * any(tensor.ndim == 5 for tensor in op.tensors())  # transitions that are written out
        return 2 * BYTES_PER_NUMBER * op.state_size * (2 * op.length + matrices * op.state_size)
    blocks = (crossing(span[1], cut, direction, op.reach if window is None else window, span[0]) for cut in cuts)
    footprint = max(op.block_footprint(i.stop - i.start, j.stop - j.start) for i, j in blocks)
    return BYTES_PER_NUMBER * (footprint + op.length)


def checked_finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise AuditError("The operator is not finite. Look for NaN or overflow in the weights and the inputs.")
    return tensor
