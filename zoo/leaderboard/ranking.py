"""From records to cells: means, spreads, marks, and ranks that ignore differences within the noise."""

import math
import shlex
import statistics
from collections.abc import Sequence
from typing import Any

from ess.reporting.measurement import t_point
from zoo.leaderboard.board import Board
from zoo.leaderboard.cells import FINISHED, Cell, Record, is_final
from zoo.utils.formatting import as_typed, as_words

Summary = dict[str, Any]
PARAMETER_MATCH = 0.15
LATE_SHARE = 0.8  # "still improving" compares the end with this much of the run
LATE_ACCURACY_GAIN, LATE_LOSS_FALL = 0.01, 0.02


def summarise(cells: Sequence[Cell], board: Board) -> list[Summary]:
    summaries = [_summary(cell, board) for cell in cells]
    for task in dict.fromkeys(cell.task for cell in cells):
        scored = [summary for summary in summaries if summary["task"] == task and summary["scores"]]
        _rank([summary for summary in scored if summary["status"] == FINISHED and len(summary["scores"]) > 1])
        for summary in scored:
            median = statistics.median(
                other["params"] for other in scored if other["mixer"] != "identity" or other is summary
            )
            summary["params_matched"] = abs(summary["params"] / median - 1) <= PARAMETER_MATCH
    return summaries


def _summary(cell: Cell, board: Board) -> Summary:
    records, lr = board["runs"], cell.chosen_lr(board["runs"])
    runs = [records.get(job.name) for job in (cell.trials() if lr is None else cell.scored(records))]
    failures = [run for run in runs if run and run["status"] != FINISHED]
    if lr is None and not all(map(is_final, runs)):  # a trial may diverge, as long as another rate finishes
        failures = [run for run in failures if not is_final(run)]
    finished = [run for run in runs if run and "test" in run]
    directions = {"causal" if mixer.get("causal", True) else "both ways" for mixer in cell.config.mixers}
    summary = {
        "task": cell.task,
        "mixer": cell.mixer,
        "status": failures[0]["status"] if failures else FINISHED if len(finished) == len(cell.seeds) else "pending",
        "message": failures[0]["message"] if failures else None,
        "ranks": None,
        "scores": [],
        "direction": "both ways" if "both ways" in directions else "causal",
        "steps": cell.config.trainer.max_steps,
        "batch_size": cell.config.trainer.batch_size,
        "lr": lr,
        "lr_at_edge": len(cell.lrs) > 2 and lr in (min(cell.lrs), max(cell.lrs)),
        "command": _command(cell, lr, finished),
        "seconds": round(sum(records.get(j.name, {}).get("seconds", 0) for j in cell.trials() + cell.scored(records))),
        "speed": board["speeds"].get(cell.task, {}).get(cell.config.name, {}),
    }
    return summary | (_over_seeds(finished) if finished else {})


def _over_seeds(runs: list[Record]) -> Summary:
    metric = "accuracy" if "accuracy" in runs[0]["test"] else "loss"
    scores = [run["test"][metric] for run in runs]
    curve = [
        [points[0][0], _mean(value for _, value in points)]
        for points in zip(*(run["curve"] for run in runs), strict=False)
    ]
    ess = {
        direction: {name: _mean(run["ess"][direction][name] for run in runs) for name in runs[0]["ess"][direction]}
        for direction in ("forward", "backward")
        if all(direction in run["ess"] for run in runs)
    }
    if "forward" in ess:
        ess["forward"]["spread"] = _spread([run["ess"]["forward"]["entropy"] for run in runs])
    return {
        "metric": metric,
        "scores": scores,
        "mean": _mean(scores),
        "spread": _spread(scores),
        "examples": runs[0]["test"]["examples"],
        "guessing": _mean(run["test"].get("guessing") for run in runs),
        "params": runs[0]["params"],
        "improving": is_improving(curve, metric),
        "ess": ess | {"windowed": any("windowed" in run["ess"].get("methods", ()) for run in runs)},
        "audit_note": next((run["ess"]["note"] for run in runs if "note" in run["ess"]), None),
        "hardware": sorted({run["hardware"] for run in runs}),
        "curve": curve,
    }


def is_improving(curve: list[list[Any]], metric: str) -> bool | None:
    """None where the run was validated too seldom to tell."""
    earlier = [value for step, value in curve if step <= LATE_SHARE * curve[-1][0]]
    if not earlier:
        return None
    before, last = earlier[-1], curve[-1][1]
    return last - before > LATE_ACCURACY_GAIN if metric == "accuracy" else before - last > LATE_LOSS_FALL * abs(before)


def _rank(summaries: list[Summary]) -> None:
    """The best and the worst rank that the noise allows. The best alone would reward a mixer for being noisy."""
    for summary in summaries:
        better = sum(clearly_beats(other, summary) for other in summaries)
        worse = sum(clearly_beats(summary, other) for other in summaries)
        summary["ranks"] = [1 + better, len(summaries) - worse]


def clearly_beats(one: Summary, other: Summary) -> bool:
    """Welch's test at 95%. Seeds that share a test set agree on its luck, so its binomial noise is added."""
    lead = (one["mean"] - other["mean"]) * (1 if one["metric"] == "accuracy" else -1)
    by_seeds = [(cell["spread"] ** 2 / len(cell["scores"]), len(cell["scores"]) - 1) for cell in (one, other)]
    variance = sum(part for part, _ in by_seeds)
    if one["metric"] == "accuracy":
        variance += sum(cell["mean"] * (1 - cell["mean"]) / cell["examples"] for cell in (one, other))
    uncertain = sum(part**2 / freedom for part, freedom in by_seeds)
    freedom = min(variance**2 / uncertain, 1000) if uncertain else 1000
    return bool(lead > t_point(max(math.floor(freedom + 1e-9), 1)) * math.sqrt(variance))


def _command(cell: Cell, lr: float | None, runs: list[Record]) -> str | None:
    """On a CPU, the number of threads decides the order of sums, and so the last digits."""
    if lr is None:
        return None
    threads = {run["threads"] for run in runs}
    prefix = f"OMP_NUM_THREADS={min(threads)} " if len(threads) == 1 and None not in threads else ""
    words = as_words(cell.settings | {"trainer.lr": lr})
    return prefix + shlex.join(["zoo", "train", "-m", *words, f"seed={as_typed(cell.seeds)[1:-1]}"])


def _mean(values: Any) -> float | None:
    values = list(values)
    return None if None in values else float(f"{statistics.mean(values):.6g}")


def _spread(values: list[Any]) -> float | None:
    return float(f"{statistics.stdev(values):.6g}") if len(values) > 1 and None not in values else None
