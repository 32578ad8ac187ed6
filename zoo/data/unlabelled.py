"""New records to predict, which may come in another format than the training data."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from zoo.data import memory
from zoo.data.columns import ID_NAME, MIN_WIDE_COLUMNS, Columns, Table, with_further_steps
from zoo.data.decode import media_kind
from zoo.data.files import NOTES, list_files, warn_of
from zoo.data.formats import READERS
from zoo.data.inputs import Audio, Image, Inputs, Series, Text
from zoo.data.rows import INPUT_NAMES, Media, Row, plain_name
from zoo.data.sources import CLUTTER, SAMPLE_ROWS
from zoo.utils.errors import InputError
from zoo.utils.io import ending, read_lines, user_path

FITTING = {Text: ("text", "dna", "protein", "list"), Series: ("array",), Image: ("media",), Audio: ("media",)}


def encoded_records(data: memory.Data, columns: Columns, inputs: Inputs) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield the id and the array of each record of a file, or of data in memory. An empty record has None."""
    is_file = memory.is_file(data)
    if is_file and not os.path.exists(user_path(data)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"The file {str(data)[:300]} does not exist. In Python, a record goes in a list of its own.")
    rows = unlabelled_rows(user_path(data), columns, inputs) if is_file else _memory_rows(data, columns, inputs)
    for name, row, own in rows:
        array = inputs.encode(row, own)
        yield name, array if array.size else None


def unlabelled_rows(path: Path, columns: Columns, inputs: Inputs) -> Iterator[tuple[str, Row, list[str]]]:
    """The id, the row and the input columns of each record of a file, or of the files in a folder."""
    is_file_input = isinstance(inputs, Image | Audio)
    if path.is_dir():
        files = [file for file in list_files(path) if not NOTES.fullmatch(file.name)]
        kinds = {Image: "image", Audio: "audio", Text: "text"}
        own = [file for file in files if media_kind(file.name) == kinds.get(type(inputs), "")]
        own = own or [file for file in files if file.suffix in READERS]
        used = set(own)
        warn_of("files of other types", [f.location for f in files if f not in used and f.suffix not in CLUTTER])
        for file in own:
            yield from unlabelled_rows(file.path, columns, inputs)
    elif ending(path.name) in READERS:
        yield from _table_rows(READERS[ending(path.name)](path), str(path), columns, inputs)
    elif isinstance(inputs, Text) and media_kind(path.name) == "text" and columns.inputs != ["file"]:
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                row = Row({"text": line}, str(path), f"line {number}")
                yield row.where, row, ["text"]
    elif is_file_input or (isinstance(inputs, Text) and media_kind(path.name) == "text"):
        yield str(path), Row({"file": Media(path.name, path)}, str(path)), ["file"]
    else:
        takes = f"This run takes {inputs.describe()}, from {', '.join(READERS)} files."
        raise InputError(f"{path} is in no format that is read. {takes}")


def _memory_rows(data: memory.Data, columns: Columns, inputs: Inputs) -> Iterator[tuple[str, Row, list[str]]]:
    rows, has_columns = memory.rows_in_memory(data, inputs)
    if has_columns:
        named = list(_table_rows(iter(rows), memory.NAME, columns, inputs))
    else:
        named = [(row.where, row, [memory.BARE]) for row in rows]
    for _, row, own in named:
        memory.check_input(row, own, inputs)
    if not has_columns:
        _check_letters(Table(rows[:SAMPLE_ROWS], memory.NAME), memory.BARE, inputs)
    return iter(named)


def _table_rows(
    rows: Iterator[Row], file: str, columns: Columns, inputs: Inputs
) -> Iterator[tuple[str, Row, list[str]]]:
    if not (sample := list(islice(rows, SAMPLE_ROWS))):
        raise InputError(f"{file} has no records.")
    names = input_columns(Table(sample, file), columns, inputs)
    cells = [name for name in sample[0].cells if name not in names]
    ids = [name for name in cells if plain_name(name) in (plain_name(columns.id or "id"), "id")]
    ids += [name for name in reversed(cells) if ID_NAME.fullmatch(plain_name(name)) and name != columns.group]
    for row in chain(sample, rows):
        name = row[ids[0]] if ids else None
        yield row.where if name is None or name == "" else str(name).strip(), row, names


def input_columns(table: Table, columns: Columns, inputs: Inputs) -> list[str]:
    """The columns of a new table that hold the input: those of training, or else the only ones of a fitting kind."""
    present, is_numbered = set(map(plain_name, table.names)), columns.inputs[0].startswith("column")
    is_one_series = isinstance(inputs, Series) and inputs.channels == 1
    others = [c for c in table.columns.values() if not ID_NAME.fullmatch(plain_name(c.name))]
    others = [column for column in others if is_numbered or column.name not in columns.targets]
    fitting = [column.name for column in others if column.kind in FITTING[type(inputs)]]
    if is_one_series and plain_name(columns.inputs[0]) in present and not is_numbered:
        return with_further_steps(columns.inputs, table.names, columns.targets)
    # Without a header, a name is only a place, which holds if the table is as wide as in training.
    has_same_places = len(table.names) == len(columns.inputs) + len(columns.targets) and len(fitting) != 1
    if present >= set(map(plain_name, columns.inputs)) and (has_same_places or not is_numbered):
        names = columns.inputs
    elif is_one_series and not fitting and len(table.steps(others)) >= MIN_WIDE_COLUMNS:
        names = table.steps(others)
        if is_numbered and len(names) != len(columns.inputs):
            raise InputError(f"{table.name} has {len(names)} columns and no header, so its steps cannot be told.")
    # A lone column may have no header, and its first record would be lost.
    elif len(fitting) == 1 and (len(present) > 1 or present <= {*INPUT_NAMES, "column1"}):
        names = fitting
    else:
        wanted, has = ", ".join(columns.inputs[:20]), ", ".join(name[:40] for name in table.names[:20])
        raise InputError(f"{table.name} needs the column {wanted}, as in training. It has {has}.")
    _check_letters(table, names[0], inputs)
    return names


def _check_letters(table: Table, column: str, inputs: Inputs) -> None:
    if isinstance(inputs, Text) and inputs.letters and plain_name(column) in table.columns:
        kind = table[column].kind
        if kind == "text" or (kind, inputs.letters) == ("protein", "dna"):
            raise InputError(f"This run reads {inputs.describe()}, and {column} of {table.name} holds others.")
