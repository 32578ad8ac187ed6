"""Read a table's cell as a label, a list, a number or an array."""

import ast
import json
import re
import unicodedata
import warnings
from functools import lru_cache
from typing import Any

import numpy as np

from zoo.data.sources.numbers import DecimalMark, to_number
from zoo.data.sources.rows import Row
from zoo.utils.errors import InputError

NO_LABEL = ("", "nan", "n/a", "#n/a", "null", "<na>")  # "NA" and "None" may be classes
SPREADSHEET_ERRORS = frozenset(("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"))
ITEM = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|[-\d.]++|True|False|None|null|true|false|nan"""
PRINTED_LIST = re.compile(rf"\[(\s*+({ITEM})\s*+,?)*+\s*\]")  # by Python, NumPy or JSON
NUMBER_SEPARATORS = re.compile(r"\s*+[;,]\s*|\s+")


def to_label(cell: Any) -> str | None:
    """Return one spelling for a class, an id or a group, whatever its type in the file, or None if it is missing."""
    return None if cell is None else _label(str(cell))


def label_in(row: Row, column: str) -> str | None:
    if (label := to_label(row[column])) in SPREADSHEET_ERRORS:
        raise InputError(f"{row.where}: {column} is {label}, a spreadsheet's error. Mend it, or leave it empty.")
    return label


def listed(cell: Any) -> list[str] | None:
    """Return the items of a list, or of a printed list such as "['a', 'b']", as text. Any other cell gives None."""
    if isinstance(cell, list | np.ndarray):
        return ["" if item is None else str(item) for item in cell]
    if not isinstance(cell, str) or not PRINTED_LIST.fullmatch(cell):
        return None
    return list(map(_unquoted, re.findall(ITEM, cell)))


def number_in(row: Row, column: str) -> float:
    """Return a cell as a number, or NaN if it is missing."""
    return _number(row[column], row.origin.decimal, row, column)


def array_in(row: Row, column: str) -> np.ndarray:
    """Return a cell that holds a list of numbers, or a list of such lists, as a float64 array.

    A text cell may hold JSON, or numbers with spaces, commas or semicolons between them.
    """
    cell = row[column]
    try:
        if isinstance(cell, str):
            cell = _split(cell, row, column)
        return np.asanyarray([] if cell is None else cell, dtype=np.float64)
    except InputError:
        raise
    except (OverflowError, RecursionError, TypeError, ValueError):
        raise InputError(f"{row.where}: {column} is not a list of numbers, or of equally long lists.") from None


@lru_cache(maxsize=2**14)
def _label(text: str) -> str | None:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if text.lower() in NO_LABEL:
        return None
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", text)


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return "" if item == "None" else item
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it
            return ast.literal_eval(item) if "\\" in item else item[1:-1]
    except (SyntaxError, ValueError):
        return item[1:-1]


def _split(text: str, row: Row, column: str) -> Any:
    if "..." in text:
        raise InputError(f"{row.where}: {column} has '...' in place of its values. Save the array as a list.")
    if text.lstrip().startswith("[["):
        return json.loads(text.replace("nan", "NaN").replace("None", "null"))
    inner = text.strip().removeprefix("[").removesuffix("]").strip()
    has_decimal_commas = re.search(r"\d,\d", inner) and re.search(r"\d(;|\s)", inner) and "." not in inner
    if has_decimal_commas:
        inner = inner.replace(",", ".")
    return [_number(part, ".", row, column) for part in NUMBER_SEPARATORS.split(inner) if inner]


def _number(cell: Any, decimal: DecimalMark, row: Row, column: str) -> float:
    try:
        return to_number(cell, decimal)
    except ValueError as error:
        raise InputError(f"{row.where}: {column} is {str(cell)[:40]!r}, {error}.") from None
