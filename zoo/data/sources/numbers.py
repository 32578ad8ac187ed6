"""Parse numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

DecimalMark = Literal[".", ",", "probably a point", "unknown"]

MISSING = frozenset(("", "nan", "n/a", "#n/a", "null", "<na>", "na", "none", "?"))
NUMBER = re.compile(r"[-+−]?(\d[\d.,]*+|\.\d++)([eE][-+]?\d+)?")
GROUPED = {  # by the decimal mark
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def decimal_mark(columns: Iterable[Sequence[str]], delimiter: str = ",") -> DecimalMark:
    """Return the decimal mark of these columns, judging by the numbers that can be read in only one way."""
    votes: dict[DecimalMark, int] = {".": 0, ",": 0}
    may_be_thousands = delimiter == ";"
    for column in columns:
        numbers = [cell for cell in map(str.strip, column) if NUMBER.fullmatch(cell)]
        for mark, other in zip(votes, ",.", strict=True):
            form = re.compile(rf"[-+−]?[\d{other}]*+[{mark}]\d+([eE][-+]?\d+)?")
            votes[mark] += sum(bool(form.fullmatch(cell) and not GROUPED[other].fullmatch(cell)) for cell in numbers)
        # What writes 990 without decimals would write 1.01, and not 1.010.
        if any(map(str.isdecimal, numbers)) and any(GROUPED[","].fullmatch(c) and c[-1] == "0" for c in numbers):
            may_be_thousands = True
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    return "unknown" if may_be_thousands else "probably a point"


def to_number(cell: Any, decimal: DecimalMark) -> float:
    """Return a cell as a number, or NaN if it is missing. A `ValueError`'s message continues "COLUMN is VALUE, "."""
    if cell is None:
        return math.nan
    if isinstance(cell, str) and not (decimal in (".", "probably a point") and _is_plain(cell)):
        cell = cell.strip().replace("\u00a0", "").replace("\u202f", "").replace("−", "-")
        if cell.lower() in MISSING:
            return math.nan
        cell = _with_a_point(cell, decimal)
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("which is not a number") from None


def _is_plain(cell: str) -> bool:
    return cell.removeprefix("-").replace(".", "", 1).isdecimal()


def _with_a_point(cell: str, decimal: DecimalMark) -> str:
    if "_" in cell:  # which Python would take for grouping
        raise ValueError("which is not a number")
    if decimal == ".":
        return cell.replace(",", "") if GROUPED["."].fullmatch(cell) else cell
    if decimal == ",":
        if "." in cell and not GROUPED[","].fullmatch(cell):
            raise ValueError("where other numbers have a decimal comma")
        return cell.replace(".", "").replace(",", ".")
    if GROUPED["."].fullmatch(cell) or (decimal == "unknown" and GROUPED[","].fullmatch(cell)):
        mark = "comma" if "," in cell else "point"
        fix = "Save the file with commas between its fields, and numbers without grouping"
        raise ValueError(f"whose {mark} could mark decimals or thousands. {fix}")
    return cell.replace(",", ".")
