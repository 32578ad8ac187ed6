"""Read new records to predict, from files or from memory. They may come in another format than the training data."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from zoo.data.codecs.base import too_long
from zoo.data.codecs.text import Text
from zoo.data.schema.matching import matched_rows
from zoo.data.schema.rules import ROW_NAMES
from zoo.data.schema.sample import ID_NAME
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources import formats, memory
from zoo.data.sources.files import NOTES, list_files, media_kind, warn_of
from zoo.data.sources.rows import Media, Origin, ReadOptions, Row, plain_name
from zoo.data.sources.source import CLUTTER, Source, Table, table_formats
from zoo.utils.errors import InputError
from zoo.utils.io import user_path

Record = tuple[str, np.ndarray | None]  # an id and an array. An empty record has None


def new_records(data: memory.Data, schema: Schema, options: ReadOptions) -> Iterator[Record]:
    """Yield each record of a file, of the files in a folder, or of data in memory."""
    for name, row, roles in new_rows(data, schema, options):
        if not row.is_continuation:
            array = schema.inputs.encode(row, roles.input).array
            yield name, array if array.size else None
        elif not schema.inputs.max_length:
            raise too_long(row)


def new_rows(data: memory.Data, schema: Schema, options: ReadOptions) -> Iterator[tuple[str, Row, Roles]]:
    """Yield the id of each record, its row, and the roles of its columns."""
    id_columns: dict[str, Sequence[str]] = {}  # by file
    for row, roles in _rows(data, schema, options.knowing(schema.roles.known_names)):
        if row.origin.file not in id_columns:
            id_columns[row.origin.file] = _id_columns(row, roles, schema.roles)
        name = " ".join(str(row[column]).strip() for column in id_columns[row.origin.file] if row[column] is not None)
        yield name.strip() or row.where, row, roles


def _rows(data: memory.Data, schema: Schema, options: ReadOptions) -> Iterator[tuple[Row, Roles]]:
    if not memory.is_file(data):
        rows, has_columns = memory.rows_in_memory(data, schema.inputs.media)
        if has_columns:
            return matched_rows([Table(memory.NAME, lambda: rows)], schema, "predict")
        for row in rows:
            if isinstance(row[memory.BARE], int | float):
                raise schema.inputs.wrong_type(row, row[memory.BARE])
        return _with_input(rows, memory.BARE)
    if not os.path.exists(path := user_path(data)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError(f"The file {str(data)[:300]} does not exist. In Python, a record goes in a list of its own.")
    return _rows_of_files(path, schema, options)


def _rows_of_files(path: Path, schema: Schema, options: ReadOptions) -> Iterator[tuple[Row, Roles]]:
    files = [file for file in list_files(path) if path.is_file() or not NOTES.fullmatch(file.name)]
    tables, kind = table_formats(files, options), schema.inputs.media or (isinstance(schema.inputs, Text) and "text")
    singles = [file for file in files if media_kind(file.name) == kind and file not in tables]
    if schema.inputs.media and path.is_file() and not tables:  # an image or a clip under any ending
        singles = files
    if tables and (not singles or (kind == "text" and schema.roles.input != ("file",))):
        yield from matched_rows(Source(path, options, media=(), split="test").tables(), schema, "predict")
        return
    if not singles:
        fix = f"This run reads {schema.inputs.describe()}. Set task.format to one of {', '.join(formats.FORMATS)}."
        if files and files[0].suffix == ".vcf":
            fix = "To score variants, use zoo score with a run of lm or mlm."
        raise InputError(f"{path} {'has no file in a' if path.is_dir() else 'is in no'} format that is read. {fix}")
    used = set(singles)
    warn_of(
        "files of other types", [file.location for file in files if file not in used and file.suffix not in CLUTTER]
    )
    for file in singles:
        if kind == "text" and schema.roles.input != ("file",):
            yield from _with_input(formats.read(file.path, "lines", options), "text")
        else:
            yield from _with_input(
                [Row({"file": Media(file.name, file.path, options.encoding)}, Origin(file.location))], "file"
            )


def _with_input(rows: Iterator[Row] | list[Row], column: str) -> Iterator[tuple[Row, Roles]]:
    roles = Roles(input=(column,))
    return ((row, roles) for row in rows)


def _id_columns(row: Row, own: Roles, trained: Roles) -> Sequence[str]:
    """Return the columns that name a table's records in the output: the run's own, `id`, or one named like it."""
    others = [name for name in row.cells if name not in own.input and name not in trained.group]
    alike = [name for name in others if plain_name(name) == "id"] + [name for name in others if ID_NAME.fullmatch(name)]
    return own.id or [*alike, *(name for name in others if ROW_NAMES.fullmatch(plain_name(name)))][:1]
