"""Read CSV and TSV, as people and spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from zoo.data.sources.formats.grid import MAX_TITLE_ROWS, first_of, names_a_known_column, rows_of
from zoo.data.sources.rows import ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import MAX_LINE, read_lines

QUOTED_TABS: dict[str, Any] = {"delimiter": "\t"}
BARE_TABS = QUOTED_TABS | {"quoting": csv.QUOTE_NONE}
DIALECTS: list[dict[str, Any]] = [QUOTED_TABS, *({"delimiter": mark} for mark in ";,|"), BARE_TABS]


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path, options.encoding)
    head = first_of(lines, len)
    if head and head[0].lower().startswith("sep="):  # Excel's hint
        head[0] = "\n"
    dialect = _dialect(head, options)
    if dialect is None:
        dialect = QUOTED_TABS
    elif dialect["delimiter"] == "\t":  # many TSV files leave quotes as they are, and the first may come late
        dialect = QUOTED_TABS if _has_proper_quotes(read_lines(path, options.encoding)) else BARE_TABS
    yield from rows_of(path, _records(path, chain(head, lines), dialect), options, dialect["delimiter"])


def _dialect(head: list[str], options: ReadOptions) -> dict[str, Any] | None:
    """Return the dialect in which most lines have one width, or None for a single column."""
    dialect = max(DIALECTS, key=lambda dialect: _fit(head, dialect))
    if not _fit(head, dialect)[0]:
        return None
    with suppress(csv.Error):
        top = list(islice(_reader(head, dialect), MAX_TITLE_ROWS))
        naming = [cells for cells in top if names_a_known_column(cells, options)]
        if naming and naming[0] == next(filter(None, top)) and all(len(cells) == 1 for cells in naming):
            return None  # the texts under that lone name hold the mark
    return dialect


def _fit(lines: list[str], dialect: dict[str, Any]) -> tuple[int, int, int]:
    """Score a dialect: return the lines in records of the commonest width, that width, and the number of records.

    All three are 0 if more lines have only a single field.
    """
    reader = _reader(lines, dialect)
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


def _has_proper_quotes(lines: Iterable[str]) -> bool:
    """Test whether every quote of a TSV file is closed, and no quoted field runs on into the next record."""
    reader, line = _reader(lines, QUOTED_TABS), 0
    try:
        for cells in reader:
            if reader.line_num > line + 1 and any("\n" in cell and "\t" in cell for cell in cells):
                return False
            line = reader.line_num
    except csv.Error:
        return False
    return True


def _records(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the cells of each record that is not empty."""
    reader, line = _reader(lines, dialect), 1
    try:
        for cells in reader:
            if cells == [""] or any(map(str.strip, cells)):  # the first is a lone column's empty record
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f'{path}, line {line}: unclosed quote. Write a quote inside a field as "".') from None


def _reader(lines: Iterable[str], dialect: dict[str, Any]) -> Any:
    without_trailing_spaces = (line.rstrip("\n ") + "\n" for line in lines)
    return csv.reader(without_trailing_spaces, skipinitialspace=True, strict=True, **dialect)
