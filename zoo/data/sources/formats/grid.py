"""Turn the lines of a CSV file or a workbook into rows, and find the header, which may have titles above it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TypeVar

from zoo.data.sources.numbers import NUMBER, decimal_mark
from zoo.data.sources.rows import UNNAMED, Origin, ReadOptions, Row, plain_name
from zoo.utils.errors import InputError, MissingOptionError

Item = TypeVar("Item")

SAMPLE_LINES, SAMPLE_CHARACTERS, MAX_TITLE_ROWS = 500, 2**23, 20
SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
LETTERS = re.compile(r"[ACGTUN]{5,}|[acgtun]{8,}|[A-Z]{20,}")


def rows_of(path: Path, lines: Iterator[tuple[int, list[str]]], options: ReadOptions, delimiter: str) -> Iterator[Row]:
    """Yield the rows of a table, given the number and the cells of each line that is not empty."""
    sample = first_of(lines, lambda line: sum(map(len, line[1])))
    if not (filled := [(line, cells) for line, cells in sample if cells != [""]]):
        return
    start, has_header = _table_start(path, filled, options)
    first_line, first = filled[start]
    names = _names(path, first) if has_header else [f"column{n}" for n in range(1, len(first) + 1)]
    columns = zip_longest(*(cells[:50] for _, cells in filled[start + has_header :]), fillvalue="")
    origin, width = Origin(str(path), decimal_mark(columns, delimiter)), len(names)
    for line, cells in chain(sample, lines):
        is_header = has_header and (line == first_line or (cells == first and width > 1))  # files may have been joined
        if line < first_line or is_header or (cells == [""] and width > 1):
            continue
        if len(cells) != width and (len(cells) < width or any(cell.strip() for cell in cells[width:])):
            hint = f" Put quotes around a text that holds {delimiter!r}." if delimiter else ""
            raise InputError(f"{path}, line {line} has {len(cells)} fields, but the table has {width} columns.{hint}")
        yield Row(dict(zip(names, cells, strict=False)), origin, f"line {line}")
    if cells[0].strip(" :").lower() in SUMMARIES and _are_numbers(cells[1:]) and not _is_like_others(cells, filled):
        raise InputError(f"{path}, line {line} sums up the others, and is no record. Remove it.")


def first_of(items: Iterator[Item], size_of: Callable[[Item], int]) -> list[Item]:
    """Take the lines that show a table's form: the first few hundred, or fewer if they are long."""
    first, size = [], 0
    for item in islice(items, SAMPLE_LINES):
        first.append(item)
        if (size := size + size_of(item)) > SAMPLE_CHARACTERS and len(first) > 2:
            break
    return first


def names_a_known_column(cells: list[str], options: ReadOptions) -> bool:
    return any(len(cell) < 200 and plain_name(cell) in options.known for cell in cells)


def _table_start(path: Path, lines: list[tuple[int, list[str]]], options: ReadOptions) -> tuple[int, bool]:
    """Return the place of the table's first row, and whether that is a header."""
    rows = [cells for _, cells in lines]
    width = Counter(map(_filled_width, rows[MAX_TITLE_ROWS:] or rows[1:] or rows)).most_common(1)[0][0]
    top = list(enumerate(rows[:MAX_TITLE_ROWS]))
    if options.header is False:
        return next((n for n, cells in top if len(cells) >= width and not cells[0].startswith("# ")), 0), False
    wide = [(n, cells) for n, cells in top if _filled_width(cells) >= width or _is_short_series(cells, width)]
    for n, cells in wide:
        known = sum(names_a_known_column([cell], options) for cell in cells)
        if known > 1 or (known and not _recurs(cells, [other for _, other in wide] + rows[n:])):
            return n, True
    start, first = next(((n, cells) for n, cells in wide if not cells[0].startswith("# ")), top[0])
    numbers = [cell.strip() for cell in first if NUMBER.fullmatch(cell.strip())]
    is_numbered = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]  # as pandas names columns
    if options.header or is_numbered:
        return start, True
    if _are_numbers(first) or any(map(UNNAMED.fullmatch, options.known)):
        return start, False
    if numbers or _recurs(first, rows[start + 1 :]) or any(LETTERS.fullmatch(cell.strip()) for cell in first):
        cause = (
            f"{path}, line {lines[start][0]} looks like a record. If it does name the columns, add task.header=true."
        )
        raise MissingOptionError(f"{cause} If not, they are called column1, column2 and so on.", {"task.header": False})
    return start, True


def _names(path: Path, header: list[str]) -> list[str]:
    names = [name.strip() or f"unnamed{n}" for n, name in enumerate(header[: _filled_width(header)], 1)]
    name, count = Counter(map(plain_name, names)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} has {count} columns named {name!r}. Rename all but one.")
    return names


def _recurs(first: list[str], others: list[list[str]]) -> bool:
    """Test whether a word of a row comes again in its column, as a class does and a column's name does not."""
    words = [(n, cell) for n, cell in enumerate(first) if cell.strip() and not NUMBER.fullmatch(cell.strip())]
    return any(n < len(cells) and cells[n] == cell for cells in others if cells != first for n, cell in words)


def _is_like_others(last: list[str], lines: list[tuple[int, list[str]]]) -> bool:
    """Test whether another row shares the last row's first cell, or all its other cells, as rows of one class do."""
    return any(cells is not last and (cells[0] == last[0] or cells[1:] == last[1:]) for _, cells in lines)


def _are_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in map(str.strip, cells) if cell and cell.lower() != "nan"]
    return bool(filled) and all(map(NUMBER.fullmatch, filled))


def _filled_width(cells: list[str]) -> int:
    return next(n for n in range(len(cells), 0, -1) if cells[n - 1].strip())


def _is_short_series(cells: list[str], width: int) -> bool:
    """Test whether a row that ends early is a short series of numbers, and so not a title."""
    return len(cells) >= width and _filled_width(cells) > 2 and _are_numbers(cells[1:])
