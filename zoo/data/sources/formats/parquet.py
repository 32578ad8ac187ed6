"""Read Parquet, with the class names and the files that the `datasets` library stores in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.sources.formats.jsonl import flat_cells
from zoo.data.sources.names import speaker_in
from zoo.data.sources.rows import Media, Origin, ReadOptions, Row
from zoo.utils.errors import InputError

BATCH_ROWS, BUFFER_BYTES = 64, 2**20  # a row may hold a large file


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    classes, origin = declared_classes(path), Origin(str(path))
    with _opened(path) as table:
        fields = list(table.schema_arrow)
        binary = [field.name for field in fields if "binary" in str(field.type)]
        tensors = {field.name: field.type for field in fields if hasattr(field.type, "permutation")}
        has_structs = any(str(field.type).startswith("struct") for field in fields)
        for number, cells in enumerate(row for batch in table.iter_batches(BATCH_ROWS) for row in batch.to_pylist()):
            row = Row(cells, origin, f"row {number}")
            for column in binary:
                cells[column] = cell = _file_or_text(cells[column], path)
                row.group = row.group or (speaker_in(cell.name) if isinstance(cell, Media) else None)
            for column, kind in tensors.items():
                if cells[column] is not None:
                    cells[column] = np.reshape(cells[column], kind.shape).transpose(kind.permutation)
            for column, names in classes.items():
                cells[column] = _named(cells[column], names, row)
            if has_structs:
                row.cells = flat_cells(cells, row.where)
            yield row


def declared_classes(path: Path) -> dict[str, list[str]]:
    """Return the names of the classes in each column that numbers them."""
    with _opened(path) as table:
        metadata = table.schema_arrow.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    items = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    return {column: item["names"] for column, item in items.items() if isinstance(item.get("names"), list)}


def read_texts(path: Path) -> Iterator[str]:
    with _opened(path) as table:
        if (column := text_column(path)) is None:
            raise InputError(f"{path} needs a 'text' column of strings; it has {', '.join(table.schema_arrow.names)}.")
        for batch in table.iter_batches(2**10, columns=[column]):
            yield from (text or "" for text in batch[column].to_pylist())


def column_names(path: Path) -> list[str]:
    with _opened(path) as table:
        return table.schema_arrow.names


def text_column(path: Path) -> str | None:
    with _opened(path) as table:
        return next((f.name for f in table.schema_arrow if f.name.lower() == "text" and "string" in str(f.type)), None)


def _file_or_text(cell: Any, table: Path) -> Any:
    """Return a binary cell as a file, or as a string where it is plain UTF-8, as some writers store text."""
    if isinstance(cell, list):
        return [_file_or_text(item, table) for item in cell]
    if isinstance(cell, bytes) and b"\0" not in cell:
        with suppress(UnicodeDecodeError):
            return cell.decode()
    content, name = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is None and not name:
        return None
    return Media(name or "", table.parent / str(name) if content is None else content)


def _named(cell: Any, names: list[str], row: Row) -> Any:
    if isinstance(cell, list):
        return [_named(item, names, row) for item in cell]
    if not isinstance(cell, int):
        return cell
    if cell >= len(names):
        raise InputError(f"{row.where} has the class {cell}, and the file names only {len(names)}.")
    return names[cell] if cell >= 0 else None  # the library's mark for no label is -1


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Replace or remove it.") from error
