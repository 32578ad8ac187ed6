"""Encode and score the targets of a regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from zoo.data.codecs.base import TargetCodec
from zoo.data.codecs.cells import array_in, number_in
from zoo.data.codecs.series import mean_and_std
from zoo.data.sources.rows import Row
from zoo.scoring.metrics import RMSE, SPEARMAN, Metric
from zoo.scoring.objectives import Regression
from zoo.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Numbers(Regression, TargetCodec):
    """Numbers encodes one number or several for each record, scaled by the training data's mean and deviation.

    The loss is on the scaled targets, and the metrics are in the original units. The baseline is the training mean.
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    primary = RMSE

    @property
    def ranking_metrics(self) -> tuple[Metric, ...]:
        return RMSE, SPEARMAN

    @property
    def digits(self) -> int:
        """Return how many digits to print, so that predictions can be told apart however far from zero they lie."""
        return min(8 + max(int(math.log10(abs(m) / s + 1)) for m, s in zip(self.mean, self.std, strict=True)), 17)

    def encode(self, row: Row, columns: Sequence[str]) -> bytes | None:
        values: list[float] = []
        for column in columns:
            is_list = isinstance(row[column], list | np.ndarray) or str(row[column]).startswith("[")
            values += array_in(row, column).flatten().tolist() if is_list else [number_in(row, column)]
        if any(map(math.isinf, values)):
            raise InputError(f"{row.where} has an infinite target.")
        return None if not values or any(map(math.isnan, values)) else np.array(values).tobytes()

    def with_names(self, cells: list[bytes], counts: np.ndarray, columns: Sequence[str]) -> Self:
        width = len(cells[0]) // 8
        return replace(
            self, names=tuple(columns if len(columns) == width else (f"{columns[0]}{n}" for n in range(width)))
        )

    def knows(self, cell: bytes) -> bool:
        if len(cell) != 8 * len(self.names):
            raise ValueError(f"has {len(cell) // 8} targets, where {len(self.names)} are expected")
        return True

    def fit(self, cells: list[bytes], counts: np.ndarray) -> Self:
        values = self._values(cells).repeat(counts[0], axis=0)
        for name, column in zip(self.names, values.T, strict=True):
            if column.min() == column.max():
                raise InputError(f"The target {name} is {column[0]:g} in all of the training data.")
        mean, std = mean_and_std([values], len(self.names))
        return replace(self, mean=mean, std=std)

    def collate(self, cells: Sequence[bytes]) -> Tensor:
        return torch.from_numpy((self._values(cells) - self.mean) / self.std).float()

    def to_units(self, outputs: Tensor) -> Tensor:
        """Undo the scaling in float64, since a target may lie far from zero."""
        wide = outputs.to(torch.float32 if outputs.is_mps else torch.float64)
        return wide * wide.new_tensor(self.std) + wide.new_tensor(self.mean)

    def kept_for_report(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, targets

    def report(self, kept: Tensor, targets: Tensor) -> dict[str, Any]:
        std, true = np.array(self.std), targets.double().numpy()
        errors, variance = kept.double().numpy() - true, true.var(0)

        def scores(errors: np.ndarray) -> dict[str, np.ndarray]:
            mse = np.square(errors).mean(0)
            r2 = np.where(variance > 0, 1 - mse / np.where(variance > 0, variance, 1), 0)
            return {"rmse": np.sqrt(mse) * std, "mae": np.abs(errors).mean(0) * std, "r2": r2}

        each = scores(errors) | {f"baseline_{key}": values for key, values in scores(true).items()}  # the mean is 0
        each["spearman"] = np.array(list(map(spearman_correlation, true.T, kept.numpy().T)))
        details = {name: {key: float(each[key][n]) for key in each} for n, name in enumerate(self.names)}
        return {key: float(values.mean()) for key, values in each.items()} | {"details": details}

    def _values(self, cells: Sequence[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(cells)).reshape(len(cells), len(self.names))


def spearman_correlation(true: np.ndarray, predicted: np.ndarray) -> float:
    """Return the correlation of the ranks, or 0 if either array is constant or not finite, and so has no order."""
    from scipy.stats import spearmanr

    has_order = all(np.isfinite(side).all() and side.min() < side.max() for side in (true, predicted))
    return float(spearmanr(true, predicted).statistic) if has_order else 0.0
