"""Sample a table's rows, and tell what kind of value each column holds."""

import re
import statistics
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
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
ID_NAME = re.compile(r"(.*[\W_]|.*[a-z](?=I))?(?i:u?u?id)s?|(?i:index|idx|no\.?|nr\.?|#|row|name|accession)")
NUMBERS = re.compile(r"\[++\s*+(-?[\d.]|nan)|(([-+]?[\d.]++(e[-+]?\d+)?|nan|\?)([\s,;]++|$)){4}", re.IGNORECASE)
NUMERALS = re.compile(r"[-+\d\s.,;?\[\]aefilnou]*", re.IGNORECASE)  # with nan, inf, null and None


class Column:
    def __init__(self, name: str, cells: list[Any]) -> None:
        self.name, self.first_cells, self._all = name, cells[:HEAD_ROWS], cells

    @cached_property
    def cells(self) -> list[Any]:
        """Return an evenly spaced sample of the cells that are not empty, in their order."""
        filled = [cell for cell in self._all if not isinstance(cell, str | float | None) or _is_filled(cell)]
        return filled[:: len(filled) // ROWS_FOR_A_KIND + 1]

    @cached_property
    def kind(self) -> str:
        """Return what the column holds: "empty", "media", "array", "number", "dna", "protein" or "text"."""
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


class Sample:
    """A Sample holds some rows of a table, by column.

    `repeating` names the id columns in which different records of one file share a value.
    """

    def __init__(self, rows: Sequence[Row], name: str, repeating: Collection[str] = ()) -> None:
        self.rows, self.name, self.repeating = rows, name, repeating
        by_column: dict[str, tuple[str, list[Any]]] = {}
        for row in rows:
            for column, cell in row.cells.items():
                by_column.setdefault(plain_name(column), (column, []))[1].append(cell)
        self.columns = {key: Column(*own) for key, own in by_column.items()}  # by plain name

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


def sample_of(rows: Iterator[Row], name: str) -> Sample:
    """Take the first rows, evenly spaced later ones, and any that bring a new column. A table may be sorted."""
    head = first_rows(rows)
    names, ids = set[str](), dict[str, "array[int]"]()  # for each id, pairs of its hash and its record's
    spaced, novel, step, size = list[Row](), list[Row](), 1, 0
    for number, row in enumerate(chain(head, rows), -len(head)):
        if not row.cells.keys() <= names:
            ids |= {name: array("q") for name in row.cells.keys() - names if ID_NAME.fullmatch(name)}
            names.update(row.cells)
            novel += [row] * (number >= 0 and len(novel) < HEAD_ROWS)
        elif number >= 0 and number % step == 0:
            spaced.append(row)
            size += _size(row)
            if _size(row) > SAMPLE_SIZE / 4 and Media not in map(type, row.cells.values()):
                break  # a pass over such rows would delay their refusal
            if size > SAMPLE_SIZE or len(spaced) > SAMPLE_ROWS:
                spaced, step, size = spaced[::2], 2 * step, size // 2
        for column, hashes in ids.items():
            if isinstance(value := row.cells.get(column), str | int) and value != "" and not row.is_continuation:
                texts = [cell for cell in row.cells.values() if isinstance(cell, str | float | Media | int)]
                texts += [number] * (len(texts) < len(row.cells))  # a row with an array is taken to be no copy
                hashes.extend((hash((row.origin.file, str(value))), hash(tuple(texts))))
    return Sample(head + spaced + novel, name, [column for column, hashes in ids.items() if _repeats(hashes)])


def _repeats(hashes: "array[int]") -> bool:
    pairs = np.array(hashes).reshape(-1, 2)
    return len(np.unique(pairs[:, 0])) < len(np.unique(pairs.sum(1)))


def mostly(flags: Iterable[Any]) -> bool:
    """Test whether nearly all flags are true, so that a broken record does not change how its column is read."""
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
