"""JSON Lines, with an object on each line, and JSON with a list of objects."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from zoo.data.rows import Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines, read_text


def read(path: Path) -> Iterator[Row]:
    lines = ((number, line.strip().lstrip("\ufeff")) for number, line in enumerate(read_lines(path), 1))
    filled = ((number, line) for number, line in lines if line)
    if (first := next(filled, None)) is None:
        return
    if first[1].startswith("["):
        for number, record in enumerate(_parse(read_text(path), path, 1), 1):
            yield _row(record, path, f"record {number}")
    else:
        for number, line in chain([first], filled):
            yield _row(_parse(line, path, number), path, f"line {number}")


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        cause = f"{path}, line {line + error.lineno - 1} is not valid JSON ({error.msg})"
        raise InputError(f"{cause}. Each line must be one whole object, or the file a list of objects.") from None


def _row(record: Any, path: Path, place: str) -> Row:
    if not isinstance(record, dict):
        raise InputError(f'{path}, {place} is not an object, such as {{"text": "...", "label": "..."}}.')
    return Row(flat_cells(record), str(path), place, decimal=None)


def flat_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    """A nested key becomes a column such as `meta.label`."""
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells |= {f"{key}.{name}": cell for name, cell in flat_cells(value).items()}
        else:
            cells[key] = value
    return cells
