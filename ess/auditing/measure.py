"""Measure one operator as its plan says."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ess.auditing.plan import Plan, Request, distinct_samples
from ess.operators import Operator
from ess.operators.base import Direction
from ess.spectra.block_maps import BlockMap
from ess.spectra.cuts import CutTable, as_table, crossing, limits, tokens_around
from ess.spectra.exact import entropy_count, exact_spectra, samples_of, tolerance_count
from ess.spectra.lanczos import Effort, estimate

SPECTRA_KEPT, VALUES_KEPT = 8, 64
METRICS = ("entropy", "tolerance", "causal", "entropy_error", "tolerance_error")


class Piece(NamedTuple):
    sample: int
    channels: slice
    cuts: list[int]
    metrics: dict[str, Tensor]  # (channels, cuts), after an axis of tolerances where there is one
    top: Tensor  # (channels, cuts, ·)


def measure(op: Operator, direction: Direction, plan: Plan, request: Request) -> dict[str, Any]:
    """Measure the operator in one direction, and return the fields of a `Measurement` that hold numbers."""
    table = plan.input_cuts or plan.cuts
    tss, ceiling = limits(op, table, direction, plan.window)
    shown_sample = int(ceiling.nansum(1).argmax())
    inside = (~ceiling[shown_sample].isnan()).nonzero()[:, 0].tolist() or [0]
    shown_cut = inside[len(inside) // 2]

    shared = distinct_samples(op) < op.batch
    own_table = plan.input_cuts[:1] if shared and plan.input_cuts else table
    pieces = _estimated if plan.method == "estimated" else _exact
    by_metric: dict[str, Tensor] = {}
    spectra = []
    for piece in pieces(op.sample(0)[0] if shared else op, own_table, direction, plan, request):
        for name, values in piece.metrics.items():
            if name not in by_metric:
                shape = *values.shape[:-2], op.batch, len(plan.channels), len(plan.cuts)
                by_metric[name] = torch.full(shape, torch.nan, dtype=torch.float64)
            samples = slice(None) if shared else slice(piece.sample, piece.sample + 1)
            by_metric[name][..., samples, piece.channels, piece.cuts] = values.cpu().unsqueeze(-3)
        if piece.sample == shown_sample and shown_cut in piece.cuts:
            spectra += piece.top[:, piece.cuts.index(shown_cut), :VALUES_KEPT].tolist()
    return {name: by_metric.get(name) for name in METRICS} | {
        "tss": tss,
        "ceiling": ceiling,
        "nearer_side": torch.minimum(*tokens_around(op, table)).double(),
        "spectrum_cut": int(as_table(op, table)[shown_sample, shown_cut]),
        "spectra": spectra[:: -(-len(spectra) // SPECTRA_KEPT) or 1],
    }


def _exact(op: Operator, cuts: CutTable, direction: Direction, plan: Plan, request: Request) -> Iterator[Piece]:
    for some in exact_spectra(
        op, cuts, direction, channels=plan.channels, memory=request.memory, window=plan.window, with_state=True
    ):
        counts = [tolerance_count(some.values, tol, request.relative) for tol in request.tols]
        metrics = {"entropy": entropy_count(some.values), "tolerance": torch.stack(counts)}
        if some.state_values is not None:
            metrics["causal"] = entropy_count(some.state_values)
        yield Piece(some.sample, some.channels, some.cuts, metrics, some.values)


def _estimated(op: Operator, cuts: CutTable, direction: Direction, plan: Plan, request: Request) -> Iterator[Piece]:
    for sample, whole, inside, own_cuts in samples_of(op, cuts):
        for slot, channel in enumerate(plan.channels):
            part = whole.channels([channel]).precise()
            for index, cut in zip(inside, own_cuts, strict=True):
                block = BlockMap(part, *crossing(part.length, cut, direction, part.reach))
                seed = hash((request.seed, sample, channel, cut)) % 2**32  # independent errors average out
                result = vars(
                    estimate(block, request.tols, request.relative, seed=seed, memory=request.memory, effort=Effort())
                )
                metrics = {
                    name: torch.tensor(result[name], dtype=torch.float64)[..., None, None]
                    for name in METRICS
                    if name in result
                }
                yield Piece(sample, slice(slot, slot + 1), [index], metrics, result["top"][None, None])
