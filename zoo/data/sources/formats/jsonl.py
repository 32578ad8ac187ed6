"""Read JSON Lines, with an object on each line, and JSON with a list of objects."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines, read_text_chunks

MAX_LIST_CHARACTERS, MAX_DEPTH = 2**28, 32  # a list is held whole
DECODER = json.JSONDecoder(strict=False)


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    origin = Origin(str(path))
    with closing(read_text_chunks(path, options.encoding)) as chunks:
        start = next((chunk for chunk in chunks if chunk.strip()), "")
    if start.lstrip().startswith("["):
        for number, record in enumerate(_parse(_whole(path, options), path, 1), 1):
            yield _row(record, origin, f"record {number}")
        return
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if line := line.strip().lstrip("\ufeff"):
            yield _row(_parse(line, path, number), origin, f"line {number}")


def flat_cells(record: Mapping[str, Any], where: str, depth: int = 1) -> dict[str, Any]:
    """Flatten a record, so that each nested key becomes a column such as `meta.label`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested more than {MAX_DEPTH} deep.")
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            cells |= {f"{key}.{name}": cell for name, cell in flat_cells(value, where, depth + 1).items()}
        else:
            cells[key] = value
    return cells


def _whole(path: Path, options: ReadOptions) -> str:
    chunks, size = [], 0
    for chunk in read_text_chunks(path, options.encoding):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_LIST_CHARACTERS:
            raise InputError(f"{path} is a list of over {MAX_LIST_CHARACTERS:,} characters. Save it as JSON Lines.")
    return "".join(chunks)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"{path}, line {line + error.lineno - 1} is not valid JSON ({error.msg})"
        raise InputError(f"{cause}. Each line must be one whole object, or the file a list of objects.") from None
    except RecursionError:
        raise InputError(f"{path}, line {line} is nested more than {MAX_DEPTH} deep.") from None
    except ValueError:
        raise InputError(f"{path} has an integer of thousands of digits, from line {line} on. Quote it.") from None


def _row(record: Any, origin: Origin, place: str) -> Row:
    row = Row(record, origin, place)
    if not isinstance(record, dict):
        raise InputError(f'{row.where} is not an object, such as {{"text": "...", "label": "..."}}.')
    if dict in map(type, record.values()):
        row.cells = flat_cells(record, row.where)
    return row
