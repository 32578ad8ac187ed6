"""The metrics that runs are compared by, and how they are shown."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

MIN_SKILL = 0.05  # of the way from the baseline to a perfect score
LUCK = 3.5  # standard errors, which the best of a run's many validations seldom reaches by chance


@dataclass(frozen=True)
class Metric:
    name: str  # its key in a split's scores
    is_share: bool  # of right answers: from 0 to 1, higher is better, and shown in percent. Else it is an error
    baseline: str  # the key of what a rule scores that ignores the question
    is_correlation: bool = False  # it is shown as a share is, but may fall to -1, and guessing scores 0

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else self.number(value)

    def number(self, value: float) -> str:
        """As in a table, where a share is in percent."""
        if self.is_share:
            return f"{100 * value:.1f}"
        return f"{value:.3f}" if self.name == "loss" else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    def merit(self, value: float) -> float:
        """The value with a sign, so that higher is better."""
        return value if self.is_share else -value

    def margin(self, value: float) -> float:
        """The change from `value` that is too small to count.

        That is 2% of an error. For a share it is a point, and above 90% a tenth of what is left.
        """
        return min(0.01, (1 - value) / 10) if self.is_share else 0.02 * abs(value)

    def sampling_variance(self, value: float, examples: int) -> float:
        """Estimate the noise that the choice of test examples adds. A correlation's is that of balanced classes."""
        return (1 - value**2 if self.is_correlation else value * (1 - value)) / examples

    def guessing_in(self, scores: Mapping[str, float]) -> float | None:
        """Return what guessing scores on the split that has these scores."""
        return 0.0 if self.is_correlation else scores.get(self.baseline)

    def best(self, values: Iterable[float]) -> float:
        return max(values, key=self.merit)

    def is_guessing(self, value: float, baselines: Mapping[str, float], answers: float = math.inf) -> bool:
        """Test whether a score is not clearly above its baseline. It is false where there is no baseline.

        With the number of `answers` that were scored, the score must also beat what luck gives on so few.
        """
        if self.baseline not in baselines or self.name == "loss":
            return False
        guessing, perfect = baselines[self.baseline], 1 if self.is_share else 0
        if self.is_share:
            luck = LUCK * math.sqrt(max(guessing * (1 - guessing), 0) / answers)
        else:  # a chance correlation r with the targets, whose variance is 1 / answers, takes r² / 2 off the error
            luck = guessing * LUCK**2 / answers / 2
        return self.merit(value - guessing) <= max(MIN_SKILL * abs(perfect - guessing), luck)


ACCURACY = Metric("accuracy", is_share=True, baseline="guessing")
LOSS = Metric("loss", is_share=False, baseline="guessing")
MICRO_F1 = Metric("micro_f1", is_share=True, baseline="baseline_micro_f1")
RMSE = Metric("rmse", is_share=False, baseline="baseline_rmse")
# Scores are ranked by the first that they have.
METRICS = {metric.name: metric for metric in (MICRO_F1, ACCURACY, RMSE, LOSS)}
F1 = Metric("f1", is_share=True, baseline="baseline_f1")
MCC = Metric("mcc", is_share=True, baseline="baseline_mcc", is_correlation=True)
SPEARMAN = Metric("spearman", is_share=True, baseline="baseline_spearman", is_correlation=True)
SPAN_F1 = Metric("span_f1", is_share=True, baseline="baseline_span_f1")
SUITE_METRICS = METRICS | {
    metric.name: metric for metric in (F1, MCC, SPEARMAN, SPAN_F1)
}  # a suite may rank by any of these


def primary_metric(scores: Mapping[str, float]) -> Metric:
    """What stored scores are ranked by. `METRICS` is ordered so that it is their objective's `primary`."""
    return next(metric for name, metric in METRICS.items() if name in scores)


def merit(scores: Mapping[str, float]) -> tuple[float, float]:
    """What chooses between weights or learning rates; higher is better. The loss weighs several targets alike."""
    metric = primary_metric(scores)
    return scores[metric.name] if metric.is_share else 0, -scores["loss"]


def beats_baseline(scores: Mapping[str, float]) -> bool:
    """True also where there is none."""
    metric = primary_metric(scores)
    if metric.baseline not in scores or metric is LOSS:
        return True
    return metric.merit(scores[metric.name]) > metric.merit(scores[metric.baseline])


def in_words(scores: Mapping[str, float]) -> str:
    shown = dict.fromkeys([LOSS, primary_metric(scores)])
    return " ".join(f"{metric.name} {metric.show(scores[metric.name]):>5}" for metric in shown)


def is_above_guessing(scores: Mapping[str, float], targets_per_example: float) -> bool:
    """Whether the accuracy is more than two standard errors above that of guessing. True where either is unknown."""
    if not {"accuracy", "guessing", "examples"} <= scores.keys():
        return True
    guessing = scores["guessing"]
    return (
        scores["accuracy"]
        > guessing + 2 * (guessing * (1 - guessing) / (scores["examples"] * targets_per_example)) ** 0.5
    )
