"""The kinds of target: how a record's cells become bytes to store, and those a tensor.

A kind's fields are plain values, which a run stores. `fit` fills them in from the data.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.inputs import mean_and_std
from zoo.data.rows import Row, to_label
from zoo.utils.errors import InputError

SEPARATORS = "|;,"
SWITCHES = dict.fromkeys(("1", "true", "yes", "x"), True) | dict.fromkeys(("0", "false", "no", ""), False)
ITEM = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|[-\d.]++|True|False"""
PRINTED_LIST = re.compile(rf"\[(\s*+({ITEM})\s*+,?)*+\s*\]")
SHORT_NAME = 2  # up to it, case tells classes apart, as in "a" and "A"


@dataclass(kw_only=True)
class Classes:
    """One class for each record, or any number of labels. A stored cell is JSON: a name, or a list of names."""

    names: list[str] = field(default_factory=list)
    is_multilabel: bool = False
    separator: str | None = None  # of the labels in a text
    is_indicators: bool = False  # whether a list has a 0 or 1 for each label

    @staticmethod
    def encode(row: Row, columns: Sequence[str]) -> bytes | None:
        """None where the record has no label."""
        if len(columns) > 1:
            is_blank = all(to_label(row[column]) is None for column in columns)
            return None if is_blank else json.dumps([column for column in columns if _is_on(row, column)]).encode()
        cell = row[columns[0]]
        if isinstance(cell, str) and PRINTED_LIST.fullmatch(cell.strip()):  # by Python, NumPy or JSON
            cell = [ast.literal_eval(item) if item[0] in "'\"" else item for item in re.findall(ITEM, cell)]
        if isinstance(cell, list | np.ndarray):
            return json.dumps([label for item in cell if (label := to_label(item))]).encode()
        return None if (label := to_label(cell)) is None else json.dumps(label).encode()

    def fit(self, cells: list[Any], counts: np.ndarray, order: Sequence[str]) -> None:
        """`cells` are the distinct ones, and `counts` how often each is trained on. Names in `order` come first."""
        texts = {cell for cell in cells if isinstance(cell, str)}
        marks = (m for m in SEPARATORS if any(m in t and set(map(str.strip, t.split(m))) & texts for t in texts))
        self.separator, self.is_indicators = next(marks, None), _are_indicators(cells)
        if self.separator == "," and all(re.fullmatch(r"-?\d+(,\d)?", text) for text in texts):
            doubtful = min(text for text in texts if "," in text)
            raise InputError(f"The label {doubtful!r} could be one number or two labels. Write it with '.' or '|'.")
        weights: Counter[str] = Counter()
        for cell, count in zip(cells, counts.tolist(), strict=True):
            weights.update(dict.fromkeys(self.labels_in(cell), count))
        self.is_multilabel = any(len(self.labels_in(cell)) != 1 for cell in cells)
        spellings: dict[str, str] = {}
        for name in sorted(weights, key=lambda name: (-weights[name], name)):
            if (first := spellings.setdefault(_folded(name), name)) != name:
                warnings.warn(f"The class {name!r} is taken for {first!r}.", stacklevel=1)
        present = set(spellings.values())
        others = sorted(present - set(order), key=lambda name: (int(name) if name.isdecimal() else -1, name))
        self.names = [name for name in dict.fromkeys(order) if name in present] + others

    def labels_in(self, cell: Any) -> list[str]:
        if self.is_indicators:
            return [str(place) for place, value in enumerate(cell) if SWITCHES[value]]
        if isinstance(cell, list):
            return list(dict.fromkeys(cell))
        separator = self.separator or ("|" if self.is_multilabel else None)
        parts = cell.split(separator) if separator and cell not in self.names else [cell]
        return [part.strip() for part in parts if part.strip()]

    def knows(self, cell: Any) -> bool:
        return set(map(_folded, self.labels_in(cell))) <= set(map(_folded, self.names))

    def tensor(self, cells: list[Any]) -> Tensor:
        """A class number for each cell, or for several labels a row of 0 and 1."""
        numbers = {_folded(name): number for number, name in enumerate(self.names)}
        table = torch.zeros(len(cells), len(self.names) if self.is_multilabel else 1, dtype=torch.int64)
        for row, cell in enumerate(cells):
            for name in self.labels_in(cell):
                if _folded(name) not in numbers:
                    raise InputError(f"The data has a class {name!r}, and the run knows only {', '.join(self.names)}.")
                if self.is_multilabel:
                    table[row, numbers[_folded(name)]] = 1
                else:
                    table[row] = numbers[_folded(name)]
        return table.to(torch.int8) if self.is_multilabel else table[:, 0]


@dataclass(kw_only=True)
class Numbers:
    """Targets of a regression. The model predicts them scaled by the training data's mean and deviation."""

    names: list[str] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)

    @staticmethod
    def encode(row: Row, columns: Sequence[str]) -> bytes | None:
        """None where any is missing."""
        values: list[float] = []
        for column in columns:
            is_list = isinstance(row[column], list | np.ndarray) or str(row[column]).startswith("[")
            values += row.array(column).flatten().tolist() if is_list else [row.number(column)]
        if np.isinf(values).any():
            raise InputError(f"{row.where} has an infinite target.")
        return None if not values or np.isnan(values).any() else np.array(values).tobytes()

    def fit(self, values: np.ndarray, columns: Sequence[str]) -> None:
        width = values.shape[1]
        self.names = list(columns) if len(columns) == width else [f"{columns[0]}{n}" for n in range(width)]
        self.mean, self.std = mean_and_std([values], width)
        for name, column in zip(self.names, values.T, strict=True):
            if column.min() == column.max():
                raise InputError(f"The target {name} is {column[0]:g} in all of the training data.")

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy((values - self.mean) / self.std).float()


def _is_on(row: Row, column: str) -> bool:
    value = (to_label(row[column]) or "").lower()
    if value not in SWITCHES:
        raise InputError(f"{row.where}: {column} is {value!r}. Among several targets, each must be 0 or 1.")
    return SWITCHES[value]


def _are_indicators(cells: list[Any]) -> bool:
    """Whether all are equally long lists of 0 and 1, with a place for each label."""
    is_switches = all(isinstance(cell, list) and set(cell) <= {"0", "1", "true", "false"} for cell in cells)
    return is_switches and len({len(cell) for cell in cells}) == 1 and len(cells[0]) > 1


def _folded(name: str) -> str:
    return name if len(name) <= SHORT_NAME else name.casefold()
