"""Define the metrics that runs are compared by, and how they are shown."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

MIN_SKILL = 0.05  # of the way from the baseline to a perfect score
LUCK = 3.5  # standard errors, which the best of a run's many validations seldom reaches by chance


@dataclass(frozen=True)
class Metric:
    name: str  # its key in a split's scores
    is_share: bool  # True: from 0 to 1, higher is better, and shown in percent. False: an error, so lower is better
    baseline: str  # the key of the baseline's score, which comes from a rule that ignores the input
    is_correlation: bool = False  # it is shown as a share is, but may fall to -1, and guessing scores 0

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else self.number(value)

    def number(self, value: float) -> str:
        """Format the value for a table, where a share is in percent without the % sign."""
        if self.is_share:
            return f"{100 * value:.1f}"
        return f"{value:.3f}" if self.name == "loss" else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    def merit(self, value: float) -> float:
        """Return the value, negated if it is an error, so that higher is always better."""
        return value if self.is_share else -value

    def margin(self, value: float) -> float:
        """Return the change from `value` that is too small to count.

        That is 2% of an error. For a share it is one percentage point, or above 90% a tenth of the gap to 100%.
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
# A split's scores are ranked by the first of these metrics that they include.
METRICS = {metric.name: metric for metric in (MICRO_F1, ACCURACY, RMSE, LOSS)}
F1 = Metric("f1", is_share=True, baseline="baseline_f1")
MCC = Metric("mcc", is_share=True, baseline="baseline_mcc", is_correlation=True)
SPEARMAN = Metric("spearman", is_share=True, baseline="baseline_spearman", is_correlation=True)
SPAN_F1 = Metric("span_f1", is_share=True, baseline="baseline_span_f1")
SUITE_METRICS = METRICS | {
    metric.name: metric for metric in (F1, MCC, SPEARMAN, SPAN_F1)
}  # a suite may rank by any of these


def primary_metric(scores: Mapping[str, float]) -> Metric:
    """Return the metric that ranks these scores. `METRICS` is ordered so that this is their objective's `primary`."""
    return next(metric for name, metric in METRICS.items() if name in scores)


def merit(scores: Mapping[str, float]) -> tuple[float, float]:
    """Return a sort key for choosing between weights or learning rates, where higher is better.

    A share, such as accuracy, decides first, and then the loss. The loss stands in for an error such as RMSE, because
    it weighs several targets alike.
    """
    metric = primary_metric(scores)
    return scores[metric.name] if metric.is_share else 0, -scores["loss"]


def beats_baseline(scores: Mapping[str, float]) -> bool:
    """Test whether the primary metric is better than its baseline. It is true where there is no baseline."""
    metric = primary_metric(scores)
    if metric.baseline not in scores or metric is LOSS:
        return True
    return metric.merit(scores[metric.name]) > metric.merit(scores[metric.baseline])


def in_words(scores: Mapping[str, float]) -> str:
    shown = dict.fromkeys([LOSS, primary_metric(scores)])
    return " ".join(f"{metric.name} {metric.show(scores[metric.name]):>5}" for metric in shown)


def is_above_guessing(scores: Mapping[str, float], targets_per_example: float) -> bool:
    """Test whether the accuracy is over two standard errors above guessing. It is true where either is unknown."""
    if not {"accuracy", "guessing", "examples"} <= scores.keys():
        return True
    guessing = scores["guessing"]
    return (
        scores["accuracy"]
        > guessing + 2 * (guessing * (1 - guessing) / (scores["examples"] * targets_per_example)) ** 0.5
    )
