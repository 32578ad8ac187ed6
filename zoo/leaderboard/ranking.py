"""Summarise each cell's records as means, spreads, marks, and ranks that ignore differences within the noise."""

import math
import shlex
import statistics
from collections.abc import Sequence
from typing import Any

from ess.reporting.statistics import Variance, margin_of
from zoo.leaderboard.cells import Cell
from zoo.leaderboard.records import Audit, Averages, Board, Curve, Finished, Summary, last_finished
from zoo.runs.sizes import short_conv_taps
from zoo.scoring.metrics import ACCURACY, SUITE_METRICS, Metric
from zoo.training.stopping import ending, history_of
from zoo.utils.errors import InputError
from zoo.utils.words import as_typed, as_words

PARAMETER_MATCH = 0.15
LATE_SHARE = 0.8  # under a fixed budget, "still rising" compares the end with this much of the run


def summarise(cells: Sequence[Cell], board: Board) -> list[Summary]:
    summaries = [_summary(cell, board) for cell in cells]
    for task in dict.fromkeys(cell.task for cell in cells):
        scored = [summary for summary in summaries if summary.task == task and summary.scores]
        _rank([summary for summary in scored if summary.status == "finished" and len(summary.scores) > 1])
        for summary in scored:
            peers = [other for other in scored if (other.init is None) == (summary.init is None)]
            sizes = [other.params or 0 for other in peers if other.mixer != "identity" or other is summary]
            summary.params_matched = abs((summary.params or 0) / statistics.median(sizes) - 1) <= PARAMETER_MATCH
    return summaries


def _summary(cell: Cell, board: Board) -> Summary:
    records, (tried, lr) = board.runs, cell.tuning(board.runs)
    jobs = cell.trials(records) if lr is None else cell.scored(records)
    failures = [failure for job in jobs if (failure := job.failure_in(records))]
    if lr is None and not all(job.record_in(records) for job in jobs):  # a trial may diverge, if another finishes
        failures = [failure for failure in failures if failure.status != "diverged"]
    tested = [run for job in jobs if isinstance(run := job.record_in(records), Finished) and run.test]
    status = "skipped" if cell.is_skipped else "finished" if len(tested) == len(cell.seeds) else "pending"
    every_run = [last_finished(records.get(job.name)) for job in cell.jobs(records)]
    return Summary(
        task=cell.task,
        mixer=cell.mixer,
        status=failures[0].status if failures else status,
        message=failures[0].message if failures else None,
        ranks=None,
        direction="causal" if all(mixer.get("causal", True) for mixer in cell.config.mixers) else "both ways",
        steps=cell.config.trainer.max_steps,
        converges=cell.converges,
        target=cell.target,
        batch_size=cell.config.trainer.batch_size,
        lr=lr,
        lr_at_edge=len(tried) > 2 and lr in (min(tried), max(tried)),
        command=_command(cell, lr, tested),
        seconds=round(sum(run.seconds for run in every_run if isinstance(run, Finished))),
        speed=board.speed_of(cell.task, cell.config.name),
        family=cell.family,
        task_family=cell.task_family,
        short_conv=short_conv_taps(cell.config.to_dict()),
        runs=[job.name for job in cell.scored(records)],
        init=cell.init,
        pretrained_lrs=list(cell.lrs) if cell.is_pretrained else None,
        **_over_seeds(cell, tested),
    )


def _over_seeds(cell: Cell, runs: list[Finished]) -> dict[str, Any]:
    """Return the fields of a `Summary` that come from its scored runs."""
    if not runs:
        return {"scores": []}
    own, tests = runs[0].metric, [run.test for run in runs if run.test]
    metric = SUITE_METRICS[cell.metric or own.name]
    if not all(metric.name in test for test in tests):
        raise InputError(f"An earlier release scored {cell.task} without {metric.name}. Choose another out=DIR.")
    scores = [test[metric.name] for test in tests]
    reached = [steps for run in runs if cell.target is not None and (steps := run.steps_to(cell.target))]
    curve = _mean_curve([run.curve for run in runs])
    return {
        "metric": metric.name,
        "validation_metric": own.name,
        "scores": scores,
        "mean": _mean(scores),
        "spread": _spread(scores),
        "examples": tests[0]["examples"],
        "standard_error": _mean(test.get("standard_error") for test in tests) if metric is ACCURACY else None,
        "validation_examples": runs[0].validation.get("examples"),
        "guessing": _mean(map(metric.guessing_in, tests)),
        "params": runs[0].params,
        "state_bytes": runs[0].state_bytes,
        "improving": any(_is_rising(run, cell) for run in runs) if cell.converges else is_improving(curve, own),
        "is_solved": len(runs) == len(cell.seeds) and all(run.ending == "solved" for run in runs),
        "reached": len(reached),
        "steps_to_target": round(statistics.mean(reached)) if len(reached) == len(cell.seeds) else None,
        "steps_taken": round(statistics.mean(run.steps for run in runs)),
        "by_length": {length: _mean(run.by_length[length] for run in runs) for length in sorted(cell.lengths)},
        "length_note": next((run.length_note for run in runs if run.length_note), None),
        "at_guessing": sum(run.ending == "at guessing" for run in runs),
        "ess": _mean_audit([run.ess for run in runs]),
        "audit_note": next((run.ess.note for run in runs if run.ess.note), None),
        "hardware": sorted({run.hardware for run in runs}),
        "curve": curve,
    }


def _is_rising(run: Finished, cell: Cell) -> bool:
    """Test whether a run ended before it had converged. All are judged by today's rule, whichever one stopped them."""
    if run.ending == "levelled off":
        return ending(history_of(run.curve, run.metric), cell.config.trainer, run.validation) is None
    return run.ending is None


def _mean_curve(curves: list[Curve]) -> Any:
    """Average the seeds' curves. A run that has stopped counts with its last score."""
    longest = max(curves, key=len)
    return [(step, _mean(curve[: n + 1][-1][1] for curve in curves)) for n, (step, _) in enumerate(longest)]


def _mean_audit(audits: list[Audit]) -> Audit:
    mean = Audit(windowed=any("windowed" in audit.methods for audit in audits))
    for direction in ("forward", "backward"):
        averages = [getattr(audit, direction) for audit in audits]
        if all(averages):
            means = {name: _mean(getattr(one, name) for one in averages) for name in Averages.model_fields}
            setattr(mean, direction, Averages(**means | {"spread": _spread([one.entropy for one in averages])}))
    return mean


def is_improving(curve: Curve, metric: Metric) -> bool | None:
    """Test whether validation still gained late in the run. Return None if it was validated too seldom to tell."""
    earlier = [value for step, value in curve if step <= LATE_SHARE * curve[-1][0]]
    if not earlier:
        return None
    before, last = earlier[-1], curve[-1][1]
    return metric.merit(last - before) > metric.margin(before)


def _rank(summaries: list[Summary]) -> None:
    """Set the best and the worst rank that the noise allows. The best alone would reward a mixer for being noisy.

    A cell that has yet to converge gets no rank, and may still pass those above it. Under a fixed budget, the score
    after those steps is the very question, so a rising cell is ranked too.
    """
    settled = [summary for summary in summaries if not (summary.converges and summary.improving)]
    for summary in settled:
        better = sum(clearly_beats(other, summary) for other in summaries)
        worse = sum(clearly_beats(summary, other) for other in settled)
        summary.ranks = 1 + better, len(summaries) - worse


def clearly_beats(one: Summary, other: Summary) -> bool:
    """Test whether `one` beats `other` by Welch's test at 95%."""
    if one.is_solved and other.is_solved:  # both were stopped at the target, so their order means nothing
        return False
    return one.primary.merit(one.mean - other.mean) > margin_between(one, other)


def margin_between(one: Summary, other: Summary) -> float:
    """Return half the width of the 95% interval of the difference between two cells' means.

    Seeds that share a test set agree on its luck, so the test set's own sampling noise is added.
    """
    variances: list[Variance] = [
        ((cell.spread or 0) ** 2 / len(cell.scores), len(cell.scores) - 1) for cell in (one, other)
    ]
    if one.primary.is_share:
        variances += [(cell.sampling_variance, math.inf) for cell in (one, other)]
    return margin_of(variances)


def _command(cell: Cell, lr: float | None, runs: list[Finished]) -> str | None:
    """Return the command that gives the cell's scores. On a CPU, the number of threads decides the order of sums."""
    if lr is None:
        return None
    threads = {run.threads for run in runs}
    prefix = f"OMP_NUM_THREADS={threads.pop()} " if len(threads) == 1 and None not in threads else ""
    words = as_words(cell.settings | {"trainer.lr": lr})
    return prefix + shlex.join(["zoo", "train", "-m", *words, f"seed={as_typed(cell.seeds)[1:-1]}"])


def _mean(values: Any) -> float | None:
    values = list(values)
    return None if None in values else float(f"{statistics.mean(values):.6g}")


def _spread(values: list[Any]) -> float | None:
    return float(f"{statistics.stdev(values):.6g}") if len(values) > 1 and None not in values else None
