"""Define what a model's outputs mean: their loss, their metrics, the baseline, and how a prediction reads."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.scoring.metrics import ACCURACY, LOSS, Metric
from zoo.utils.errors import InputError

IGNORE_INDEX = -100  # the target of a position that the loss and the accuracy leave out
LABELS_SHOWN = 3

MetricSums = dict[str, float]  # by the objective's `sum_names`, over scored targets


class Objective(ABC):
    """An Objective says what a task minimises and reports.

    Its metrics are kept as sums, which add up over microbatches, steps and processes.
    """

    name: str  # which a run stores
    primary: Metric = LOSS
    sum_names: tuple[str, ...] = ("scored", "loss")
    is_by_position = False  # whether a record's targets are as long as its input

    @property
    def digits(self) -> int:
        """Return the number of significant digits with which a prediction is written."""
        return 8

    @property
    def ranking_metrics(self) -> tuple[Metric, ...]:
        """Return the metrics among this objective's scores that a suite can rank by."""
        return (self.primary,)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over the scored targets."""

    @abstractmethod
    def describe(self, output: Tensor, labels: Sequence[str] | None) -> list[str]:
        """Return one example's prediction, in words."""

    @abstractmethod
    def columns(self, outputs: Tensor, labels: Sequence[str] | None) -> list[tuple[str, list[Any]]]:
        """Return a batch's predictions as the columns of a table, whose first is named `prediction` or starts so."""

    def by_position(self, output: Tensor, labels: Sequence[str] | None) -> list[str]:
        """Return the prediction at each position of one example, whose output is (L, width)."""
        named = self.columns(output.flatten(0, -2), labels)
        columns = [values for _, values in (named[:1] if named[0][0] == "prediction" else named)]
        return [
            ",".join(f"{v:.{self.digits}g}" if isinstance(v, float) else v for v in row)
            for row in zip(*columns, strict=True)
        ]

    def to_units(self, outputs: Tensor) -> Tensor:
        """Undo any scaling of the targets."""
        return outputs

    def kept_for_report(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return what `report` needs of a batch, with a row for each scored target, or None without a report."""
        return None

    def report(self, kept: Tensor, targets: Tensor) -> dict[str, Any]:
        """Return the metrics of a whole split that cannot be summed over batches.

        The entry "details" has a mapping for each class or target.
        """
        return {}

    def count(self, targets: Tensor) -> Tensor:
        """Count the targets that are scored."""
        return targets.new_full((), len(targets), dtype=torch.int64)

    def sums(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> list[Tensor]:
        """Return a scalar for each of `sum_names`, with no host sync. `loss` is the batch's mean loss."""
        scored = self.count(targets)
        return [scored, loss * scored]

    def means(self, sums: MetricSums) -> dict[str, float]:
        return {"loss": sums["loss"] / sums["scored"]}

    def check(self, targets: Tensor, width: int) -> None:  # noqa: B027 (most objectives take any target)
        """Refuse targets that outputs of this width cannot express. It runs on the host."""

    def baseline(self, targets: Iterable[Tensor]) -> float | None:
        """Return the primary metric of the best constant prediction over these batches, or None without a baseline."""
        return None


class Classification(Objective):
    """Classification minimises cross-entropy, with the classes on the last axis. A single logit means two classes."""

    name, primary, sum_names = "classification", ACCURACY, ("scored", "loss", "correct")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        _check_shapes(outputs, targets)
        if outputs.shape[-1] > 1:
            return F.cross_entropy(outputs.flatten(0, -2), targets.flatten().long(), ignore_index=IGNORE_INDEX)
        scored = is_scored(targets)
        logits, labels = torch.where(scored, outputs[..., 0], 0), (targets * scored).to(outputs.dtype)
        return (F.binary_cross_entropy_with_logits(logits, labels, reduction="none") * scored).sum() / scored.sum()

    def describe(self, output: Tensor, labels: Sequence[str] | None) -> list[str]:
        probs = all_logits(output).softmax(-1)
        likeliest = probs.argsort(descending=True)[:LABELS_SHOWN].tolist()
        return [f"{labels[n] if labels else n} {probs[n]:.1%}" for n in likeliest]

    def columns(self, outputs: Tensor, labels: Sequence[str] | None) -> list[tuple[str, list[Any]]]:
        probs = all_logits(outputs).softmax(-1)
        names = labels or [str(number) for number in range(probs.shape[-1])]
        predictions = [names[number] for number in probs.argmax(-1).tolist()]
        return [("prediction", predictions), *zip(names, probs.T.tolist(), strict=True)]

    def count(self, targets: Tensor) -> Tensor:
        return is_scored(targets).sum()

    def sums(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> list[Tensor]:
        _check_shapes(outputs, targets)
        return [*super().sums(outputs, targets, loss), (all_logits(outputs).argmax(-1) == targets).sum()]

    def means(self, sums: MetricSums) -> dict[str, float]:
        return super().means(sums) | {"accuracy": sums["correct"] / sums["scored"]}

    def check(self, targets: Tensor, width: int) -> None:
        last = max(width - 1, 1)
        strays = targets[is_scored(targets) & ((targets < 0) | (targets.long() > last))]
        if len(strays):
            raise InputError(f"The task has the target {int(strays[0])}, but its head has the classes 0 to {last}.")

    def baseline(self, targets: Iterable[Tensor]) -> float:
        counts: Counter[int] = Counter()
        for batch in targets:
            counts.update(batch[is_scored(batch)].tolist())
        return max(counts.values()) / counts.total()


class Regression(Objective):
    """Regression minimises the mean squared error."""

    name = "regression"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.reshape(targets.shape), targets)

    def describe(self, output: Tensor, labels: Sequence[str] | None) -> list[str]:
        return [f"{value:.{self.digits}g}" for value in self.to_units(output).flatten().tolist()]

    def columns(self, outputs: Tensor, labels: Sequence[str] | None) -> list[tuple[str, list[Any]]]:
        values = self.to_units(outputs).reshape(len(outputs), -1).T.tolist()
        if len(values) == 1:
            return [("prediction", values[0])]
        return [(f"prediction_{labels[n] if labels else n}", column) for n, column in enumerate(values)]


class Cosine(Regression):
    """Cosine minimises one minus the cosine between an output and its target, which are vectors."""

    name = "cosine"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 1 - F.cosine_similarity(outputs.float(), targets.float()).mean()

    def means(self, sums: MetricSums) -> dict[str, float]:
        return super().means(sums) | {"cosine": 1 - sums["loss"] / sums["scored"]}


OBJECTIVES = {objective.name: objective for objective in (Classification(), Regression())}


def is_scored(targets: Tensor) -> Tensor:
    return targets.long() != IGNORE_INDEX  # in uint8, IGNORE_INDEX would wrap around to a class


def all_logits(outputs: Tensor) -> Tensor:
    return F.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def _check_shapes(logits: Tensor, targets: Tensor) -> None:
    if logits.shape[:-1] != targets.shape:
        raise InputError(
            f"The task's head gives {tuple(logits.shape)}, which does not fit targets of shape "
            f"{tuple(targets.shape)}. The head must give the targets' shape plus a last axis of classes."
        )
