"""CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from zoo.data.rows import INPUT_NAMES, TARGET_NAMES, Row, decimal_mark, plain_name
from zoo.utils.errors import InputError
from zoo.utils.io import MAX_LINE, read_lines

SAMPLE_LINES, MAX_TITLE_ROWS = 500, 10
DIALECTS: list[dict[str, Any]] = [
    *({"delimiter": mark} for mark in "\t;,|"),
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},  # many TSV files leave quotes as they are
]
SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")


def read(path: Path) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path)
    head = list(islice(lines, SAMPLE_LINES))
    if head and head[0].lower().startswith("sep="):  # Excel's hint
        head[0] = "\n"
    dialect = max(DIALECTS, key=lambda dialect: _fit(head, dialect))
    if not _fit(head, dialect)[0]:  # a single column
        dialect = {"delimiter": "\t"}
    records = _records(path, chain(head, lines), dialect)
    sample = list(islice(records, SAMPLE_LINES))
    if not (filled := [cells for _, cells in sample if cells != [""]]):
        return
    start, names, has_header = _header(path, filled)
    decimal, mark = decimal_mark(cell for cells in filled[start:] for cell in cells[:50]), dialect["delimiter"]
    first_line = next(line for line, cells in sample if cells is filled[start])
    first_cells = Counter(cells[0] for cells in filled)
    for line, cells in chain(sample, records):
        is_header = has_header and cells == filled[start]  # it recurs where files were joined
        if line < first_line or is_header or (cells == [""] and len(names) > 1):
            continue
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            hint = f"Put quotes around a text that holds {mark!r}."
            raise InputError(f"{path}, line {line} has {len(cells)} fields, and the columns are {len(names)}. {hint}")
        if mark == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            raise InputError(f"{path}, line {line} has a quote that takes in the next records. Double it.")
        yield Row(dict(zip(names, cells, strict=False)), str(path), f"line {line}", decimal)
    if cells[0].strip().lower() in SUMMARIES and first_cells[cells[0]] <= 1 and _has_only_numbers(cells[1:]):
        raise InputError(f"{path}, line {line} sums up the others, and is no record. Remove it.")


def _records(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each record that is not empty."""
    reader, line = csv.reader(_without_trailing_spaces(lines), skipinitialspace=True, strict=True, **dialect), 1
    try:
        for cells in reader:
            if cells == [""] or any(cell.strip() for cell in cells):  # the first is a lone column's empty record
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line} has a quote that is not closed, or not doubled ({error}).") from None


def _without_trailing_spaces(lines: Iterable[str]) -> Iterator[str]:
    return (line.rstrip("\n ") + "\n" for line in lines)


def _fit(lines: list[str], dialect: dict[str, Any]) -> tuple[int, int, int]:
    """The number of lines in records of the commonest width, if they are most; that width; and the records."""
    reader = csv.reader(_without_trailing_spaces(lines), skipinitialspace=True, strict=True, **dialect)
    lines_by_width: Counter[int] = Counter()
    read = records = 0
    with suppress(csv.Error):  # the sample may end inside a quoted text
        for cells in reader:
            if any(cells):
                lines_by_width[len(cells)] += reader.line_num - read
            read, records = reader.line_num, records + 1
    singles = lines_by_width.pop(1, 0)
    width, count = max(lines_by_width.items(), key=lambda item: item[1], default=(0, 0))
    return (count, width, records) if count >= singles else (0, 0, 0)


def _header(path: Path, rows: list[list[str]]) -> tuple[int, list[str], bool]:
    """The row at which the table starts, the names of its columns, and whether that row holds them."""
    width = Counter(map(_filled_width, rows[MAX_TITLE_ROWS:] or rows[1:] or rows)).most_common(1)[0][0]

    def is_title(cells: list[str]) -> bool:
        is_short = _filled_width(cells) < width and not _has_only_numbers(cells[1:])
        return is_short or cells[0].startswith("# ")

    start = next((n for n, cells in enumerate(rows[:MAX_TITLE_ROWS]) if not is_title(cells)), 0)
    if not _has_usual_name(rows[start]):  # it may be a title with a comma
        start = next((n for n, cells in enumerate(rows[: start + 3]) if _has_usual_name(cells, TARGET_NAMES)), start)
    first = [cell.strip() for cell in rows[start][: _filled_width(rows[start])]]
    if not _is_header(first, [cells for cells in rows[start + 1 :] if cells != rows[start]]):
        return start, [f"column{n}" for n in range(1, len(rows[start]) + 1)], False
    names = [name or f"unnamed{n}" for n, name in enumerate(first, 1)]
    name, count = Counter(map(plain_name, names)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} has {count} columns named {name!r}. Rename all but one.")
    return start, names, True


def _has_only_numbers(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) > 1 and all(re.fullmatch(r"[-+\d.,eE]+", cell) for cell in filled)


def _filled_width(cells: list[str]) -> int:
    return max(n for n, cell in enumerate(cells, 1) if cell.strip())


def _is_header(first: list[str], others: list[list[str]]) -> bool:
    """Whether the first row differs in kind from the others. Wide tables may number their columns."""
    if _has_usual_name(first):
        return True
    numbers = [float(cell.replace(",", ".")) for cell in first if NUMBER.fullmatch(cell)]
    if len(numbers) > 2 and (numbers == sorted(set(numbers)) or numbers == sorted(set(numbers), reverse=True)):
        return len(numbers) < len(first) or numbers == list(range(len(first)))
    if numbers:
        return numbers == list(range(len(numbers))) and len(numbers) > 1
    recurs = any(cell and cell == cells[n].strip() for cells in others for n, cell in enumerate(first[: len(cells)]))
    return not recurs


def _has_usual_name(cells: list[str], names: tuple[str, ...] = ("id", *INPUT_NAMES, *TARGET_NAMES)) -> bool:
    return any(plain_name(cell) in names for cell in cells if len(cell) > 1)
