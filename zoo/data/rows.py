"""A record as a reader finds it, and the ways in which its cells can be read."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.utils.errors import InputError
from zoo.utils.io import read_bytes

TARGET_NAMES = ("label", "labels", "class", "classes", "target", "targets", "y", "category")
INPUT_NAMES = ("text", "sequence", "seq", "sentence", "smiles", "series", "x", "input", "inputs")
NO_LABEL = ("", "nan", "n/a", "#n/a", "null", "<na>")  # "NA" and "None" may be classes
NO_NUMBER = (*NO_LABEL, "na", "none", "?")
NUMBER_SEPARATORS = re.compile(r"\s*[;,]\s*|\s+")
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class Media(NamedTuple):
    """An image, a clip or a document."""

    name: str  # of its file, which may be unknown
    content: bytes | Path

    def read(self) -> bytes:
        return read_bytes(self.content) if isinstance(self.content, Path) else self.content


@dataclass
class Row:
    cells: dict[str, Any]  # by column
    file: str
    place: str = ""  # in the file, such as "line 7"
    decimal: str | None = "."  # the file's decimal mark, or None where it does not show
    split: str | None = None  # where the file states one
    group: str | None = None  # of records that belong in one split, such as a speaker's

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}" if self.place else self.file

    def find(self, column: str) -> str | None:
        """A column's name as this row spells it."""
        if column in self.cells:
            return column
        return next((name for name in self.cells if plain_name(name) == plain_name(column)), None)

    def __getitem__(self, column: str) -> Any:
        name = self.find(column)
        return None if name is None else self.cells[name]

    def number(self, column: str) -> float:
        """NaN where it is missing."""
        return self._as_number(self[column], column)

    def array(self, column: str) -> np.ndarray:
        """A list of numbers, or of such lists, as float64. A text holds JSON, or spaces or commas between them."""
        cell = self[column]
        if isinstance(cell, str):
            cell = self._split(cell, column)
        try:
            return np.array([] if cell is None else cell, dtype=np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{self.where}: {column} is not a list of numbers, or of equally long lists.") from None

    def _split(self, text: str, column: str) -> Any:
        if "..." in text:
            raise InputError(f"{self.where}: {column} has '...' in place of its values. Save the array as a list.")
        if text.lstrip().startswith("[["):
            try:
                return json.loads(text.replace("nan", "NaN").replace("None", "null"))
            except json.JSONDecodeError:
                return text
        inner = text.strip().removeprefix("[").removesuffix("]").strip()
        has_decimal_commas = re.search(r"\d,\d", inner) and re.search(r"\d(;|\s)", inner) and "." not in inner
        if has_decimal_commas:
            inner = inner.replace(",", ".")
        return [self._as_number(part, column, ".") for part in NUMBER_SEPARATORS.split(inner) if inner]

    def _as_number(self, cell: Any, column: str, decimal: str | None = None) -> float:
        try:
            return to_number(cell, decimal or self.decimal)
        except ValueError as error:
            raise InputError(f"{self.where}: {column} is {str(cell)[:40]!r}, {error}.") from None


def to_number(cell: Any, decimal: str | None) -> float:
    """NaN for a missing value. The message of a `ValueError` continues a sentence about the cell."""
    if cell is None:
        return math.nan
    if isinstance(cell, str):
        cell = re.sub("[\u00a0\u202f]", "", cell.strip()).replace("−", "-")
        if cell.lower() in NO_NUMBER:
            return math.nan
        if decimal is None and GROUPED["."].fullmatch(cell):
            raise ValueError("whose comma could mark decimals or thousands. Save numbers without grouping")
        if decimal == "," and "." in cell and not GROUPED[","].fullmatch(cell):
            raise ValueError("where other numbers have a decimal comma")
        if GROUPED[decimal or "."].fullmatch(cell):
            cell = cell.replace("." if decimal == "," else ",", "")
        if decimal != ".":
            cell = cell.replace(",", ".")
    try:
        return float(cell)
    except (TypeError, ValueError):
        raise ValueError("which is not a number") from None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the numbers among these cells use, by those that could not be read the other way."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        for mark, other in ((".", ","), (",", ".")):
            is_number = re.fullmatch(rf"[-+−]?[\d{other}]*\d[{mark}]\d+([eE][-+]?\d+)?", cell)
            if is_number and not GROUPED[other].fullmatch(cell):
                votes[mark] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def to_label(cell: Any) -> str | None:
    """One spelling for a class, an id or a group, whatever its type in the file. None where it is missing."""
    text = " ".join(unicodedata.normalize("NFC", "" if cell is None else str(cell)).split())
    if text.lower() in NO_LABEL:
        return None
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", text)


def plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", column).strip().casefold())
