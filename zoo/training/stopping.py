"""When a run stops early, and which weights it keeps. `history` has a row for each validation."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zoo.scoring.metrics import merit, primary_metric
from zoo.settings.schema import TrainerOptions
from zoo.training.optimizer import warmup_steps

History = Sequence[Mapping[str, Any]]
Ending = Literal["solved", "levelled off", "at guessing"]  # the last is flat too, but goes on to the cap
LUCK = 5  # margins, by which the score of a model that has learned nothing may wander


def has_reached_target(history: History, options: TrainerOptions) -> bool:
    if options.target_accuracy is None or not history:
        return False
    return history[-1]["validation"].get("accuracy", 0) >= options.target_accuracy


def is_flat(history: History, options: TrainerOptions, margins: int = 1) -> bool:
    """Whether the score has stopped gaining. The warm-up, whose rate is too low to tell, uses up no patience."""
    if options.patience is None or sum(row["step"] >= warmup_steps(options) for row in history) <= options.patience:
        return False
    metric = primary_metric(history[-1]["validation"])
    return metric.is_flat([row["validation"][metric.name] for row in history], options.patience, margins)


def is_at_guessing(history: History, baseline: Mapping[str, float]) -> bool:
    """Whether no validation was clearly above the baseline. Runs sit there and then leap, so flat says nothing."""
    metric = primary_metric(history[-1]["validation"])
    return metric.is_guessing(metric.best(row["validation"][metric.name] for row in history), baseline)


def has_levelled_off(history: History, options: TrainerOptions, baseline: Mapping[str, float]) -> bool:
    return is_flat(history, options) and not is_at_guessing(history, baseline)


def ending(history: History, options: TrainerOptions, baseline: Mapping[str, float]) -> Ending | None:
    """How a run stands at its last validation. None if it is still rising."""
    if has_reached_target(history, options):
        return "solved"
    if has_levelled_off(history, options, baseline):
        return "levelled off"
    if is_at_guessing(history, baseline) and is_flat(history, options, margins=LUCK):
        return "at guessing"
    return None


def kept_row(history: History, options: TrainerOptions) -> Mapping[str, Any]:
    """The validation whose weights the run tests and saves."""
    return max(history, key=lambda row: merit(row["validation"])) if options.keep == "best" else history[-1]
