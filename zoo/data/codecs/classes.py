"""Encode one class or any number of labels for each record, and score predictions beside baselines."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.data.codecs.class_names import NamedTargets
from zoo.data.splits import SPLITS
from zoo.scoring.metrics import F1, MCC, MICRO_F1, Metric
from zoo.scoring.objectives import Classification, MetricSums
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of


@dataclass(frozen=True, kw_only=True)
class Classes(Classification, NamedTargets):
    """Classes encodes one class for each record. The baseline always predicts the split's largest class.

    With two classes, `f1` is that of the second, such as 1 beside 0. Its baseline always predicts that class.
    """

    @property
    def ranking_metrics(self) -> tuple[Metric, ...]:
        return (self.primary, MCC, F1) if len(self.names) == 2 else (self.primary, MCC)

    def with_names(self, cells: list[bytes], counts: np.ndarray, columns: Sequence[str]) -> NamedTargets:
        """Return the codec for these cells. It is a `Labels` if any cell has several names or none."""
        codec = self.reading(cells, counts)
        if len(codec.names) < 2:
            fix = "Classification needs two or more. With folders, task.path must hold two or more class folders."
            raise InputError(f"The data gives only the classes {list(codec.names)}. {fix}")
        if any(len(codec.labels_in(cell)) != 1 for cell in cells):
            return Labels(**asdict(codec))
        if len(codec.names) > max(counts.sum() / 2, 20):
            cause = f"{columns[0]} has {len(codec.names):,} values in {counts.sum():,} records: too many classes."
            raise InputError(f"{cause} Name another column as task.target, or for numbers use task=regress.")
        return codec

    def knows(self, cell: bytes) -> bool:
        return len(self.labels_in(cell)) == 1 and super().knows(cell)

    def strata(self, cells: list[bytes]) -> np.ndarray:
        return self.collate(cells).numpy()

    def fit(self, cells: list[bytes], counts: np.ndarray) -> Self:
        classes = self.strata(cells)
        for split, own in zip(SPLITS[1:], counts[1:], strict=True):
            present = np.unique(classes[own > 0])
            unseen = [self.names[number] for number in np.setdiff1d(present, classes[counts[0] > 0]).tolist()]
            if len(unseen) == len(present):
                raise InputError(f"No {split} class is a training class: {some_of(unseen)}.")
            if unseen:
                warnings.warn(f"Training lacks these {split} classes: {some_of(unseen)}.", stacklevel=1)
        return self

    def collate(self, cells: Sequence[bytes]) -> Tensor:
        for cell in set(cells) - self._numbered.keys():
            (self._numbered[cell],) = self.numbers_in(cell)
        return torch.tensor([self._numbered[cell] for cell in cells], dtype=torch.int64)

    def kept_for_report(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Keep the predicted class, and the second class's lead over the first."""
        return torch.stack([outputs.argmax(-1).float(), outputs[:, 1] - outputs[:, 0]], dim=1), targets

    def report(self, kept: Tensor, targets: Tensor) -> dict[str, Any]:
        from sklearn import metrics

        true, predicted = targets.numpy(), kept[:, 0].long().numpy()
        present = np.union1d(true, predicted)
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of one class, or of many
            rows = metrics.precision_recall_fscore_support(true, predicted, labels=present, zero_division=0)
        largest, classes = rows[3].max() / len(true), np.count_nonzero(rows[3])
        scores = {"macro_f1": float(rows[2].mean()), "mcc": matthews_correlation(true, predicted)}
        scores["baseline_macro_f1"] = float(2 * largest / (1 + largest) / classes)
        if len(self.names) == 2:
            scores["f1"] = float(metrics.f1_score(true, predicted, zero_division=0))
            scores["baseline_f1"] = float(2 * true.mean() / (1 + true.mean()))
        if len(self.names) == classes == 2:
            scores["auroc"] = float(metrics.roc_auc_score(true, kept[:, 1].nan_to_num().numpy()))
        return scores | {"details": _by_class([self.names[number] for number in present.tolist()], rows)}

    @cached_property
    def _numbered(self) -> dict[bytes, int]:
        return {}


@dataclass(frozen=True, kw_only=True)
class Labels(NamedTargets):
    """Labels encodes any number of labels for each record, each with its own logit.

    Accuracy counts the records whose labels are all correct.

    The baseline predicts the same labels for every record: those that give the best F1.
    """

    name, primary, sum_names = "multilabel", MICRO_F1, ("scored", "loss", "correct", "hits", "named")
    remark = ", with any number of labels"

    def with_names(self, cells: list[bytes], counts: np.ndarray, columns: Sequence[str]) -> Self:
        return self.reading(cells, counts)

    def collate(self, cells: Sequence[bytes]) -> Tensor:
        table = np.zeros((len(cells), len(self.names)), np.int8)
        for row, cell in zip(table, cells, strict=True):
            row[self.numbers_in(cell)] = 1
        return torch.from_numpy(table)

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

    def kept_for_report(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, targets

    def report(self, kept: Tensor, targets: Tensor) -> dict[str, Any]:
        from sklearn import metrics

        true, logits = targets.numpy(), kept.nan_to_num().numpy()
        predicted, shares = logits > 0, true.mean(0)
        present, varied = np.flatnonzero(true.any(0) | predicted.any(0)), np.flatnonzero((shares > 0) & (shares < 1))
        if not len(varied):
            return {}
        rows = metrics.precision_recall_fscore_support(true, predicted, labels=present, zero_division=0)
        return {
            "macro_f1": float(rows[2].mean()),
            "baseline_macro_f1": float((2 * shares / (1 + shares))[shares > 0].mean()),
            "mcc": float(np.mean([matthews_correlation(true[:, n], predicted[:, n]) for n in varied])),
            "auroc": float(np.mean([metrics.roc_auc_score(true[:, n], logits[:, n]) for n in varied])),
            "guessing": float(np.unique(true, axis=0, return_counts=True)[1].max() / len(true)),
            "details": _by_class([self.names[number] for number in present.tolist()], rows),
        }


def matthews_correlation(true: np.ndarray, predicted: np.ndarray) -> float:
    """Compute the Matthews correlation from each class's counts, without scikit-learn's classes × classes table."""
    size, count = int(max(true.max(), predicted.max())) + 1, float(len(true))
    trues, predictions = (np.bincount(side, minlength=size).astype(np.float64) for side in (true, predicted))
    spread = math.sqrt((count**2 - trues @ trues) * (count**2 - predictions @ predictions))
    return float((count * (true == predicted).sum() - trues @ predictions) / spread) if spread else 0.0


def _by_class(names: Sequence[str], rows: Sequence[np.ndarray]) -> dict[str, dict[str, float]]:
    keys = ("precision", "recall", "f1", "examples")
    by_class = zip(names, zip(*(values.tolist() for values in rows), strict=True), strict=True)
    return {name: dict(zip(keys, values, strict=True)) for name, values in by_class}
