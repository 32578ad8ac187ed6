"""Carry out `zoo truncate`, which finds the smallest rank of state that keeps a run's accuracy."""

import statistics
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

import ess
from ess.reporting.measurement import peak_ess
from zoo.analysis.recurrences import audit_recurrences
from zoo.runs.run import open_with_options
from zoo.scoring.metrics import is_above_guessing
from zoo.settings.plugins import PathLike
from zoo.training.distributed import refuse_several_processes
from zoo.training.evaluate import score_split
from zoo.utils.errors import InputError

MICROBATCH_TOKENS = 2048  # each holds its factors in float64


@dataclass(frozen=True, kw_only=True)
class Options:
    keep: Annotated[float, Field(gt=0, le=1)] = 0.99  # of the accuracy with the whole state
    examples: PositiveInt = 200


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """A Truncation holds the rank found, and the entropy-ESS per channel, averaged over the recurrent layers."""

    rank: int
    examples: int
    ess: float
    peak_ess: float
    causal_ess: float
    tss: int


def smallest_rank(
    path: PathLike,
    settings: Mapping[str, Any],
    show: Callable[[int, float], None] = lambda rank, accuracy: None,
    *,
    refuse_guessing: bool = True,
) -> Truncation:
    """Find the smallest rank that keeps the accuracy. The bisection assumes that a higher rank is never worse."""
    refuse_several_processes("Truncation", "runs in one process")
    options, run = open_with_options(path, settings, Options)
    if "correct" not in run.objective.sum_names:
        raise InputError("Truncation compares accuracies, and this run's task is not scored by accuracy.")
    run.warn_of_other_data()
    model, split = run.model.to(run.device), run.held_out("validation", options.examples)
    layers = audit_recurrences(run, "Truncation", options.examples)
    size = max(round(one.max("tss")) for one in layers)
    micro_batch_size = max(MICROBATCH_TOKENS // run.task.seq_len, 1)

    def score(rank: int) -> float:
        accuracy = score_split(model, run, split, micro_batch_size)["accuracy"]
        show(rank, accuracy)
        return accuracy

    def keeps_accuracy(rank: int) -> bool:
        with ess.truncated(model, rank):
            return score(rank) >= least

    least = options.keep * score(size)
    baseline = run.baseline(split)
    if refuse_guessing and not is_above_guessing(baseline | {"accuracy": least}, run.targets_per_example()):
        guessing = f"guessing, which scores {baseline['guessing']:.1%}"
        raise InputError(f"No rank can be told: the accuracy to keep is not clearly above {guessing}.")
    return Truncation(
        rank=bisect_left(range(size), True, key=keeps_accuracy),
        examples=len(split),
        ess=statistics.mean(one.average("entropy") for one in layers),
        peak_ess=peak_ess(layers),
        causal_ess=statistics.mean(one.average("causal") for one in layers),
        tss=size,
    )
