"""A sample of a table's rows, and what kind of value each column holds."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from zoo.data.codecs.cells import to_label
from zoo.data.codecs.text import FOREIGN, NO_LETTERS
from zoo.data.sources.numbers import MISSING, NUMBER
from zoo.data.sources.rows import Media, Row, plain_name
from zoo.utils.errors import unknown

HEAD_ROWS, SAMPLE_ROWS, ROWS_FOR_A_KIND = 200, 5000, 400
MIN_DNA, MIN_PROTEIN = 4, 20  # letters, or a column could hold grades or codes
SAMPLE_SIZE, CELL_SIZE = 2**23, 16  # in characters
NUMBERS = re.compile(r"\[++\s*+(-?[\d.]|nan)|(([-+]?[\d.]++(e[-+]?\d+)?|nan|\?)([\s,;]++|$)){4}", re.IGNORECASE)
NUMERALS = re.compile(r"[-+\d\s.,;?\[\]aefilnou]*", re.IGNORECASE)  # with nan, inf, null and None


class Column:
    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self.name, self.rows = name, rows

    @cached_property
    def cells(self) -> list[Any]:
        """Some of those that are filled, in their order."""
        cells = (row[self.name] for row in self.rows)
        filled = [cell for cell in cells if not isinstance(cell, str | float | None) or _is_filled(cell)]
        return filled[:: len(filled) // ROWS_FOR_A_KIND + 1]

    @cached_property
    def kind(self) -> str:
        """One of empty, media, array, number, dna, protein and text."""
        if not self.cells:
            return "empty"
        if any(isinstance(cell, Media) for cell in self.cells):
            return "media"
        if lists := [cell for cell in self.cells if isinstance(cell, list | np.ndarray)]:
            return (
                "text" if any(isinstance(item, str | Media | dict) for cell in lists for item in cell[:3]) else "array"
            )
        texts = [str(cell).strip()[:1000] for cell in self.cells]
        if mostly(
            NUMBER.fullmatch(text.replace("\xa0", "").replace("\u202f", "")) or text.lower() in MISSING
            for text in texts
        ):
            return "number"
        if mostly(NUMBERS.match(text) and NUMERALS.fullmatch(text[:200]) for text in texts):
            return "array"
        sequences = [_letters_in(text) for text in texts if text not in NO_LETTERS]
        is_named, length = plain_name(self.name) == "sequence", statistics.median(map(len, sequences or [""]))
        if mostly(text and not FOREIGN["dna"].search(text.upper()) for text in sequences):
            return "dna" if is_named or length >= MIN_DNA else "text"
        if mostly(text and not FOREIGN["protein"].search(text.upper() if is_named else text) for text in sequences):
            return "protein" if is_named or length >= MIN_PROTEIN else "text"
        return "text"

    @property
    def has_a_number(self) -> bool:
        return any(NUMBER.fullmatch(str(cell).strip()) for cell in self.cells)

    def repeats(self, *, within_files: bool = False) -> bool:
        """Test whether different records share a value."""
        first: dict[Any, Row] = {}
        for row in self.rows:
            if (value := to_label(row[self.name])) and not row.is_continuation:
                other = first.setdefault((within_files and row.origin.file, value), row)
                if other is not row and str(other.cells) != str(row.cells):
                    return True
        return False


class Sample:
    def __init__(self, rows: Sequence[Row], name: str) -> None:
        self.rows, self.name = rows, name
        self.columns: dict[str, Column] = {}  # by plain name
        for column in dict.fromkeys(column for row in rows for column in row.cells):
            self.columns.setdefault(plain_name(column), Column(column, rows))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns.values()]

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self.columns

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise unknown(f"column of {self.name}", name, self.names[:50])
        return self.columns[plain_name(name)]


def first_rows(rows: Iterator[Row]) -> list[Row]:
    """Take the first rows, or fewer if they are large."""
    head, size = [], 0
    for row in rows:
        head.append(row)
        if len(head) == HEAD_ROWS or (size := size + _size(row)) > SAMPLE_SIZE:
            break
    return head


def rows_from_all_over(rows: Iterator[Row]) -> list[Row]:
    """Take the first rows, evenly spaced later ones, and any that bring a new column. A table may be sorted."""
    head = first_rows(rows)
    if len(head) < HEAD_ROWS:  # that is all, or the rows are so large that a pass would delay their refusal
        return head
    names = {name for row in head for name in row.cells}
    novel: list[Row] = []
    spaced: list[Row] = []
    step, size = 1, 0
    for number, row in enumerate(rows):
        if not row.cells.keys() <= names and len(novel) < HEAD_ROWS:
            names.update(row.cells)
            novel.append(row)
        elif number % step == 0:
            spaced.append(row)
            if (size := size + _size(row)) > SAMPLE_SIZE or len(spaced) > SAMPLE_ROWS:
                spaced, step, size = spaced[::2], 2 * step, size // 2
    return head + spaced + novel


def mostly(flags: Iterable[Any]) -> bool:
    """Test whether nearly all hold, so that a broken record does not change how its column is read."""
    held = list(map(bool, flags))
    return sum(held) >= min(0.9 * len(held), max(len(held) - 1, 2))


def _letters_in(text: str) -> str:
    """Join the words of a text if they are equally long, as spaced letters, k-mers and wrapped lines are."""
    *words, last = text.split() or [""]
    is_even = len(set(map(len, words))) <= 1 and (len(words) != 1 or len(words[0]) >= 10)
    return "".join([*words, last]) if is_even else ""


def _is_filled(cell: str | float | None) -> bool:
    return (isinstance(cell, str) and len(cell) > 20) or to_label(cell) is not None


def _size(row: Row) -> int:
    size = 0
    for cell in row.cells.values():
        content = cell.content if isinstance(cell, Media) else cell
        size += CELL_SIZE + (len(content) if isinstance(content, str | bytes | list) else getattr(content, "size", 0))
    return size
