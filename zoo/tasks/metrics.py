"""The metrics that runs are compared by, and how they are shown."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str  # its key in a split's scores
    is_share: bool  # of right answers: from 0 to 1, higher is better, and shown in percent. Else it is an error
    baseline: str  # the key of what a rule scores that ignores the question

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.3f}"

    def merit(self, value: float) -> float:
        """The value with a sign, so that higher is better."""
        return value if self.is_share else -value


ACCURACY = Metric("accuracy", is_share=True, baseline="guessing")
LOSS = Metric("loss", is_share=False, baseline="guessing")
METRICS = {metric.name: metric for metric in (ACCURACY, LOSS)}  # scores are ranked by the first that they have


def primary_metric(scores: Mapping[str, float]) -> Metric:
    """What stored scores are ranked by. `METRICS` is ordered so that it is their objective's `primary`."""
    return next(metric for name, metric in METRICS.items() if name in scores)


def in_words(scores: Mapping[str, float]) -> str:
    shown = dict.fromkeys([LOSS, primary_metric(scores)])
    return " ".join(f"{metric.name} {metric.show(scores[metric.name]):>5}" for metric in shown)
