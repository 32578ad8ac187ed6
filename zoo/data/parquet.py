"""Parquet files with a text, or a label and a file's bytes, in each row, as the `datasets` library writes them."""

import json
from pathlib import Path
from typing import Any

from zoo.data.items import Item, speaker_of
from zoo.utils.errors import InputError


def read_table(file: Path, split: str) -> tuple[list[Item], list[str]]:
    """The rows, and the class names that the file declares."""
    table = _read(file)
    media = [field.name for field in table.schema if "binary" in str(field.type)]
    label = next((name for name in table.column_names if name.lower() in ("label", "labels")), None)
    if not media or label is None:
        raise InputError(
            f"{file} needs a 'label' column and one with the bytes of files; it has {', '.join(table.column_names)}."
        )
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features.get(label, {}).get("names") or []
    speakers = table["speaker_id"].to_pylist() if "speaker_id" in table.column_names else [None] * len(table)
    rows = zip(table[media[0]].to_pylist(), table[label].to_pylist(), speakers, strict=True)
    return [_row_item(file, number, *row, names, split) for number, row in enumerate(rows)], names


def read_texts(file: Path) -> list[str]:
    table = _read(file)
    if (column := _text_column(table)) is None:
        raise InputError(f"{file} needs a 'text' column of strings; it has {', '.join(table.column_names)}.")
    return [text or "" for text in table[column].to_pylist()]


def holds_text(file: Path) -> bool:
    return _text_column(_read(file)) is not None


def _text_column(table: Any) -> str | None:
    return next((f.name for f in table.schema if f.name.lower() == "text" and "string" in str(f.type)), None)


def _read(file: Path) -> Any:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            return pyarrow.parquet.ParquetFile(stream).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({error}). Replace or remove it.") from error


def _row_item(file: Path, number: int, cell: Any, label: Any, speaker: Any, names: list[str], split: str) -> Item:
    name = f"Row {number} of {file}"
    content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is None and not path:
        raise InputError(f"{name} holds no file. Fill or remove that row.")
    is_number = isinstance(label, int)
    if label is None or (is_number and (label < 0 or (names and label >= len(names)))):
        raise InputError(f"{name} has no valid label ({label}). Label or remove that row.")
    if speaker is None:
        speaker = speaker_of(path) if path else f"{file.name}:{number}"
    content = file.parent / str(path) if content is None else content
    return Item(name, content, names[label] if is_number and names else str(label), split, str(speaker))
