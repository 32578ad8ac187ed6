"""Read the name of a class, or the names of several labels, from a cell."""

import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from zoo.data.codecs.base import TargetCodec
from zoo.data.codecs.cells import label_in, listed, to_label
from zoo.data.sources.rows import Row
from zoo.utils.errors import InputError

SWITCHES = dict.fromkeys(("1", "true", "yes", "x"), True) | dict.fromkeys(("0", "false", "no", ""), False)
INTERVAL = re.compile(r"\[[-\d.]++, ?[-\d.]++\]")
SHORT_NAME = 2  # in names up to this length, letter case tells classes apart, as in "a" and "A"


@dataclass(frozen=True, kw_only=True)
class NamedTargets(TargetCodec):
    """NamedTargets is the base of the codecs of classes and labels. A stored cell is JSON: a text, or a list."""

    separator: str = "|"  # of the labels in a text
    is_indicators: bool = False  # whether a list has a 0 or 1 for each label

    def encode(self, row: Row, columns: Sequence[str]) -> bytes | None:
        if len(columns) > 1:
            is_blank = all(to_label(row[column]) is None for column in columns)
            return None if is_blank else json.dumps([column for column in columns if _is_on(row, column)]).encode()
        if isinstance(cell := row[columns[0]], list | np.ndarray):
            if any(isinstance(item, list | dict | np.ndarray) for item in cell):
                raise InputError(f"{row.where}: {columns[0]} is nested, and must be a class or a list of labels.")
            return json.dumps([label for item in cell if (label := to_label(item))]).encode()
        return None if (label := label_in(row, columns[0])) is None else _as_json(label)

    def knows(self, cell: bytes) -> bool:
        return all(self.number_of(name) is not None for name in self.labels_in(cell))

    def number_of(self, name: str) -> int | None:
        return self.numbers.get(_folded(name))

    def numbers_in(self, cell: bytes) -> list[int]:
        return [self.numbers[_folded(name)] for name in self.labels_in(cell)]

    def labels_in(self, cell: bytes) -> list[str]:
        value = json.loads(cell)
        if isinstance(value, str) and _folded(value) in self.numbers:
            return [value]
        if (items := _items(value)) is None:
            items = [part.strip() for part in value.split(self.separator) if part.strip()]
        elif self.is_indicators:
            return [str(place) for place, item in enumerate(items) if SWITCHES.get(item, True)]
        return list(dict.fromkeys(items))

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Map each name to its number. The keys are folded, so that differences such as letter case do not count."""
        return {_folded(name): number for number, name in enumerate(self.names)}

    def reading(self, cells: list[bytes], counts: np.ndarray) -> Self:
        """Return the codec with the names that these cells hold. Those that it has already come first."""
        values = [json.loads(cell) for cell in cells]
        lists = [items for items in map(_items, values) if items is not None]
        intervals = [value for value in values if isinstance(value, str) and INTERVAL.fullmatch(value)]
        are_switches = len(lists) == len(values) and all(set(items) <= {"0", "1", "true", "false"} for items in lists)
        is_indicators = are_switches and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        are_classes = len(intervals) == len(lists) and not is_indicators
        reader = replace(self, names=tuple(intervals) if are_classes else (), is_indicators=is_indicators)
        return replace(reader, names=reader.spellings(cells, counts, self.names))

    def spellings(self, cells: list[bytes], counts: np.ndarray, declared: Sequence[str]) -> tuple[str, ...]:
        """Return each name of these cells in its commonest spelling. The `declared` ones come first."""
        weights: Counter[str] = Counter()
        for cell, count in zip(cells, counts.tolist(), strict=True):
            weights.update(dict.fromkeys(self.labels_in(cell), count))
        spellings: dict[str, str] = {}
        for name in sorted(weights, key=lambda name: (-weights[name], name)):
            if (first := spellings.setdefault(_folded(name), name)) != name:
                warnings.warn(f"The class {name!r} is taken for {first!r}.", stacklevel=1)
        present = set(spellings.values())
        others = sorted(present - set(declared), key=lambda name: (len(name) if name.isdecimal() else 0, name))
        return (*(name for name in dict.fromkeys(declared) if name in present), *others)


def _items(value: str | list[str]) -> list[str] | None:
    """Return the items of a list, or of a printed list such as "['a', 'b']". Any other text gives None."""
    items = listed(value)
    return items if items is None or isinstance(value, list) else [label for item in items if (label := to_label(item))]


def _is_on(row: Row, column: str) -> bool:
    value = (to_label(row[column]) or "").lower()
    if value not in SWITCHES:
        raise InputError(f"{row.where}: {column} is {value!r}. Among several targets, each must be 0 or 1.")
    return SWITCHES[value]


@lru_cache(maxsize=2**14)
def _as_json(label: str) -> bytes:
    return json.dumps(label).encode()


def _folded(name: str) -> str:
    """Return a name without what typing changes: letter case, full-width letters and a closing full stop."""
    return name if len(name) <= SHORT_NAME else unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
