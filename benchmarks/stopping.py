"""How often the stopping rule is wrong and what it costs, on simulated and recorded curves, beside a simpler rule."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed import write
from benchmarks.stopping_curves import SHAPES, Simulated, learning, random_labels
from zoo.leaderboard.records import Board, Finished
from zoo.scoring.metrics import ACCURACY, LOSS, RMSE, Metric
from zoo.settings.schema import TrainerOptions
from zoo.training.stopping import ending, history_of, stopping_step

RESULTS = Path(__file__).parent / "results"
MUCH = 3  # margins: 3 points of accuracy, or 6% of an error
# The metric, the validation examples and the patience.
CASES = [(ACCURACY, 400, 8), (ACCURACY, 400, 4), (ACCURACY, 40, 8), (ACCURACY, 4000, 8), (LOSS, 400, 8), (RMSE, 400, 8)]

Rule = Callable[[Simulated, Metric, int], int | None]  # the number of validations after which a run stops, if it does


def trend_rule(run: Simulated, metric: Metric, patience: int) -> int | None:
    """Apply the trainer's own rule."""
    history = history_of(enumerate(run.scores.tolist(), start=1), metric)
    return stopping_step(history, TrainerOptions(patience=patience, warmup_steps=0), run.baseline)


def best_score_rule(run: Simulated, metric: Metric, patience: int) -> int | None:
    """Stop once the best score has gained at most a margin in the patience, or in the last fifth if that is longer."""
    best = [metric.merit(value) for value in np.maximum.accumulate(metric.merit(run.scores))]
    for count in range(patience + 1, len(best) + 1):
        before, now = best[count - max(patience, count // 5) - 1], best[count - 1]
        if metric.merit(now - before) <= metric.margin(before) and not metric.is_guessing(now, run.baseline):
            return count
    return None


RULES: dict[str, Rule] = {"trend": trend_rule, "best score": best_score_rule}


def has_much_to_gain(run: Simulated, metric: Metric, after: int) -> bool:
    """Test whether the truth, after so many validations, still has `MUCH` to gain within the cap."""
    so_far = metric.best(run.truth[:after])
    margin = 0.01 if metric.is_share else metric.margin(so_far)
    return bool(metric.merit(metric.best(run.truth) - so_far) >= MUCH * margin)


def judge(rule: Rule, runs: Sequence[Simulated], metric: Metric, patience: int) -> dict[str, Any]:
    """Count the runs that a rule stops, and those that it stops too early. One that goes on takes its whole cap."""
    stops = [(run, rule(run, metric, patience)) for run in runs]
    return {
        "runs": len(runs),
        "stopped": sum(stop is not None for _, stop in stops),
        # No rule stops sooner than this, so a run with less to gain then would only flatter it.
        "with_much_to_gain": sum(has_much_to_gain(run, metric, patience + 1) for run in runs),
        "stopped_too_early": sum(stop is not None and has_much_to_gain(run, metric, stop) for run, stop in stops),
        "median_validations": statistics.median(stop or len(run.scores) for run, stop in stops),
    }


def simulate(metric: Metric, examples: int, patience: int, count: int, seed: int) -> list[dict[str, Any]]:
    """Return a row for each shape and rule. The rules see the same runs."""
    draw = np.random.default_rng(seed)
    runs = {name: [learning(shape, metric, examples, draw) for _ in range(count)] for name, shape in SHAPES.items()}
    if metric is not LOSS:  # which has no baseline
        runs["random labels"] = [random_labels(metric, examples, draw) for _ in range(count)]
    case = {"metric": metric.name, "examples": examples, "patience": patience}
    return [
        case | {"shape": shape, "rule": name} | judge(rule, runs[shape], metric, patience)
        for shape in runs
        for name, rule in RULES.items()
    ]


def share_stopped_too_early(rows: Sequence[dict[str, Any]]) -> float:
    """Pool some rows of `simulate`."""
    return sum(row["stopped_too_early"] for row in rows) / sum(row["with_much_to_gain"] for row in rows)


def replay(board: Board) -> list[dict[str, Any]]:
    """Return each scored run of a leaderboard that did not solve its task, with the step that the rule gives."""
    rows = []
    for record in board.runs.values():
        if isinstance(record, Finished) and record.test and record.config and record.ending != "solved":
            trainer = record.config["trainer"]
            options = TrainerOptions(
                **{key: trainer[key] for key in ("patience", "schedule", "warmup_steps", "max_steps")}
            )
            judged = (history_of(record.curve, record.metric), options, record.validation)
            recorded = {"job": record.job, "ending": record.ending, "steps": record.steps}
            rows.append(recorded | {"rule_stops_at": stopping_step(*judged), "rule_says": ending(*judged)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="of each shape")
    parser.add_argument("--seed", type=int, default=0, help="the rule's constants were chosen on seed 1")
    parser.add_argument("--board", type=Path, default=RESULTS / "cpu/leaderboard.json", help="the curves to replay")
    parser.add_argument("--out", type=Path, default=Path("stopping.json"))
    arguments = parser.parse_args()
    simulated = []
    for metric, examples, patience in CASES:
        simulated += (rows := simulate(metric, examples, patience, arguments.runs, arguments.seed))
        for rule in RULES:
            own = {row["shape"]: row for row in rows if row["rule"] == rule}
            print(
                f"{metric.name}, {examples} examples, patience {patience}, {rule}: "
                f"{share_stopped_too_early(list(own.values())):.1%} stopped too early; "
                f"a flat run takes {own['flat']['median_validations']:g} validations",
                flush=True,
            )
    recorded = replay(Board.model_validate_json(arguments.board.read_text(encoding="utf-8")))
    stopped = [row for row in recorded if row["ending"] == "levelled off"]
    print(f"Of {len(stopped)} runs recorded as levelled off, {sum(not row['rule_stops_at'] for row in stopped)} go on.")
    write(arguments.out, {"format": 1, "seed": arguments.seed, "simulated": simulated, "recorded": recorded})


if __name__ == "__main__":
    main()
