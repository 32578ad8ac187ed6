"""The objectives of records, with a prediction each. They also report metrics of a whole split, beside baselines."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.data.targets import Numbers
from zoo.tasks.metrics import MICRO_F1, RMSE
from zoo.tasks.objectives import Classification, MetricSums, Objective, Regression


class Labelling(Classification):
    """One class for each record. The baseline always names the split's largest class."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def essentials(self, outputs: Tensor) -> Tensor:
        """The predicted class, and the second class's lead over the first."""
        return torch.stack([outputs.argmax(-1).float(), outputs[:, 1] - outputs[:, 0]], dim=1)

    def report(self, essentials: Tensor, targets: Tensor) -> dict[str, Any]:
        from sklearn import metrics

        true, predicted = targets.numpy(), essentials[:, 0].long().numpy()
        present = np.union1d(true, predicted)
        with warnings.catch_warnings(action="ignore"):  # of splits with one class, or with many
            rows = metrics.precision_recall_fscore_support(true, predicted, labels=present, zero_division=0)
            scores = {"macro_f1": float(rows[2].mean()), "mcc": float(metrics.matthews_corrcoef(true, predicted))}
        largest, classes = rows[3].max() / len(true), np.count_nonzero(rows[3])
        scores["baseline_macro_f1"] = float(2 * largest / (1 + largest) / classes)
        if len(self.names) == classes == 2:
            scores["auroc"] = float(metrics.roc_auc_score(true, essentials[:, 1].nan_to_num().numpy()))
        return scores | {"details": _by_class([self.names[number] for number in present.tolist()], rows)}


class MultiLabelling(Objective):
    """Any number of labels for each record, each with its own logit. Accuracy counts records that are wholly right.

    The baseline names the labels that give the best F1 when they are named for every record.
    """

    name, primary, sum_names = "multilabel", MICRO_F1, ("scored", "loss", "correct", "hits", "named")

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype))

    def describe(self, output: Tensor, labels: Sequence[str] | None) -> list[str]:
        probs = output.sigmoid()
        likeliest = probs.argsort(descending=True)[: max(int((probs > 0.5).sum()), 1)].tolist()
        return [f"{self.names[number]} {probs[number]:.1%}" for number in likeliest]

    def columns(self, outputs: Tensor, labels: Sequence[str] | None) -> list[tuple[str, list[Any]]]:
        chosen = ["|".join(self.names[n] for n in row.nonzero()[:, 0].tolist()) for row in outputs > 0]
        return [("prediction", chosen), *zip(self.names, outputs.sigmoid().T.tolist(), strict=True)]

    def sums(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> list[Tensor]:
        predicted, true = outputs > 0, targets > 0
        counts = [(predicted == true).all(1).sum(), (predicted & true).sum(), predicted.sum() + true.sum()]
        return super().sums(outputs, targets, loss) + counts

    def means(self, sums: MetricSums) -> dict[str, float]:
        shares = {"accuracy": sums["correct"] / sums["scored"], "micro_f1": 2 * sums["hits"] / max(sums["named"], 1)}
        return super().means(sums) | shares

    def baseline(self, targets: Iterable[Tensor]) -> float:
        table = torch.cat(list(targets))
        hits = table.sum(0).sort(descending=True).values.cumsum(0)
        return float((2 * hits / (len(table) * torch.arange(1, len(hits) + 1) + table.sum())).max())

    def essentials(self, outputs: Tensor) -> Tensor:
        return outputs

    def report(self, essentials: Tensor, targets: Tensor) -> dict[str, Any]:
        from sklearn import metrics

        true, logits = targets.numpy(), essentials.nan_to_num().numpy()
        predicted, shares = logits > 0, true.mean(0)
        present, varied = np.flatnonzero(true.any(0) | predicted.any(0)), np.flatnonzero((shares > 0) & (shares < 1))
        if not len(varied):
            return {}
        rows = metrics.precision_recall_fscore_support(true, predicted, labels=present, zero_division=0)
        return {
            "macro_f1": float(rows[2].mean()),
            "baseline_macro_f1": float((2 * shares / (1 + shares))[shares > 0].mean()),
            "mcc": float(np.mean([metrics.matthews_corrcoef(true[:, n], predicted[:, n]) for n in varied])),
            "auroc": float(np.mean([metrics.roc_auc_score(true[:, n], logits[:, n]) for n in varied])),
            "guessing": float(np.unique(true, axis=0, return_counts=True)[1].max() / len(true)),
            "details": _by_class([self.names[number] for number in present.tolist()], rows),
        }


class ScaledRegression(Regression):
    """The loss is that of the scaled targets, and the metrics are in their units. The baseline is the training mean."""

    primary = RMSE

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers

    def to_units(self, outputs: Tensor) -> Tensor:
        """In float64, since a target may lie far from zero."""
        wide = outputs.to(torch.float32 if outputs.is_mps else torch.float64)
        return wide * wide.new_tensor(self.numbers.std) + wide.new_tensor(self.numbers.mean)

    def essentials(self, outputs: Tensor) -> Tensor:
        return outputs

    def report(self, essentials: Tensor, targets: Tensor) -> dict[str, Any]:
        std, true = np.array(self.numbers.std), targets.double().numpy()
        errors = essentials.double().numpy() - true
        mse, variance = np.square(errors).mean(0), true.var(0)
        each = {
            "rmse": np.sqrt(mse) * std,
            "mae": np.abs(errors).mean(0) * std,
            "r2": np.where(variance > 0, 1 - mse / np.where(variance > 0, variance, 1), 0),
            "baseline_rmse": np.sqrt(np.square(true).mean(0)) * std,
            "baseline_mae": np.abs(true).mean(0) * std,
        }
        names = enumerate(self.numbers.names)
        details = {name: {key: float(values[n]) for key, values in each.items()} for n, name in names}
        return {key: float(values.mean()) for key, values in each.items()} | {"details": details}


def _by_class(names: Sequence[str], rows: Sequence[np.ndarray]) -> dict[str, dict[str, float]]:
    keys = ("precision", "recall", "f1", "examples")
    by_class = zip(names, zip(*(values.tolist() for values in rows), strict=True), strict=True)
    return {name: dict(zip(keys, values, strict=True)) for name, values in by_class}
