"""Parquet files with a text, or a label and a file's bytes, in each row, as the `datasets` library writes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.data.items import Item, speaker_of
from zoo.utils.errors import InputError

BATCH_ROWS, BUFFER_BYTES = 64, 2**20  # a row may hold a large file


def declared_classes(file: Path) -> list[str]:
    schema = _schema(file)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return features.get(_columns(file)[1], {}).get("names") or []


def read_labels(file: Path) -> Iterator[str]:
    column, names = _columns(file)[1], declared_classes(file)
    for number, row in enumerate(_rows(file, [column], 2**14)):
        label, is_number = row[column], isinstance(row[column], int)
        if label is None or (is_number and (label < 0 or (names and label >= len(names)))):
            raise InputError(f"Row {number} of {file} has no valid label ({label}). Label or remove that row.")
        yield names[label] if is_number and names else str(label)


def read_items(file: Path, split: str) -> Iterator[Item]:
    media = _columns(file)[0]
    columns = [name for name in (media, "speaker_id") if name in _schema(file).names]
    for number, (row, label) in enumerate(zip(_rows(file, columns), read_labels(file), strict=True)):
        name, cell, speaker = f"Row {number} of {file}", row[media], row.get("speaker_id")
        content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if content is None and not path:
            raise InputError(f"{name} holds no file. Fill or remove that row.")
        if speaker is None:
            speaker = speaker_of(path) if path else f"{file.name}:{number}"
        yield Item(name, str(file.parent / str(path)) if content is None else content, label, split, str(speaker))


def read_texts(file: Path) -> Iterator[str]:
    if (column := text_column(file)) is None:
        raise InputError(f"{file} needs a 'text' column of strings; it has {', '.join(_schema(file).names)}.")
    return (row[column] or "" for row in _rows(file, [column], 2**10))


def text_column(file: Path) -> str | None:
    return next((f.name for f in _schema(file) if f.name.lower() == "text" and "string" in str(f.type)), None)


def _columns(file: Path) -> tuple[str, str]:
    """The column with the files, and that with the labels."""
    schema = _schema(file)
    media = next((field for field in schema if "binary" in str(field.type)), None)
    label = next((name for name in schema.names if name.lower() in ("label", "labels")), None)
    if media is None or label is None:
        needs = "a 'label' column and one with the bytes of files"
        raise InputError(f"{file} needs {needs}; it has {', '.join(schema.names)}.")
    if "list<" in str(media.type):
        raise InputError(f"In {file}, the column {media.name!r} holds a list of files in each row. It must hold one.")
    return media.name, label


def _schema(file: Path) -> Any:
    with _opened(file) as table:
        return table.schema_arrow


def _rows(file: Path, columns: list[str], batch_size: int = BATCH_ROWS) -> Iterator[dict[str, Any]]:
    with _opened(file) as table:
        for batch in table.iter_batches(batch_size, columns=columns):
            yield from batch.to_pylist()


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({error}). Replace or remove it.") from error
