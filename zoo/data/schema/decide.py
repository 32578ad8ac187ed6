"""Deciding the schema of a new run, from a sample of its training data."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from zoo.data.cache import remembered
from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.data.codecs.cells import array_in
from zoo.data.codecs.decode import is_audio
from zoo.data.codecs.media import Audio, Image
from zoo.data.codecs.series import Series
from zoo.data.codecs.text import Text
from zoo.data.schema.rules import assign_roles, has_a_role_in_splitting
from zoo.data.schema.sample import Column, Sample, first_rows, mostly, rows_from_all_over
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources.corpus import ENDINGS
from zoo.data.sources.files import NOTES, list_files, media_kind
from zoo.data.sources.formats import parquet
from zoo.data.sources.names import partition_values
from zoo.data.sources.rows import Media, Origin, ReadOptions, Row, TimeFirst
from zoo.data.sources.source import FILE_NAMES, Source, table_formats
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of

TIME_OVER_CHANNELS = 4


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The user's options for each kind of input."""

    max_length: int | None = None
    channels_first: bool | None = None
    size: int = 32
    patch: int = 4
    stride: int = 160


def decide_schema(source: Source, asked: Roles, options: InputOptions, targets: TargetCodec | None) -> Schema:
    """Return the roles and the codecs, before these have been fitted to the data."""
    target_kind = None if targets is None else "number" if targets.name == "regression" else "class"

    def decide() -> dict[str, object]:
        sample = _training_sample(source)
        paths = _path_columns(source, sample)
        roles = assign_roles(sample, asked, target_kind, paths)
        if targets:
            _refuse_several_sets(source, [column for column in paths if column.name not in roles.columns])
        if target_kind == "class":
            _refuse_labels_by_position(sample, roles)
        return Schema(roles, _input_codec([sample[name] for name in roles.input], roles, options)).to_dict()

    key = str(source.root), source.options.as_key(), asked, options, target_kind
    return replace(Schema.from_dict(remembered(source.files, key, decide)), targets=targets)


def holds_plain_text(root: Path, options: ReadOptions) -> bool:
    """Test whether a language model reads a path as it is, and not as records."""
    files = [file for file in list_files(root) if root.is_file() or not NOTES.fullmatch(file.name)]
    tables = table_formats(files, options)
    if parquets := [file.path for file in files if file.suffix == ".parquet" and parquet.text_column(file.path)]:
        sample = Sample(first_rows(parquet.read(parquets[0], options)), str(root))
        is_partitioned = any(partition_values(file.name) for file in tables)
        return not is_partitioned and not any(map(has_a_role_in_splitting, sample.columns.values()))
    texts = [file for file in files if file.suffix in ENDINGS and file not in tables]
    if texts and sum(file.size for file in texts) < sum(file.size for file in tables):
        fix = "Add task.as_text=true to read the text, or task.as_text=false for the records."
        raise InputError(f"{root} holds text, such as {texts[0].name}, and records, such as {min(tables).name}. {fix}")
    return bool(texts) or not tables


def _training_sample(source: Source) -> Sample:
    """Sample the training files, which may have more columns than the others."""
    tables = [table for table in source.tables() if table.split in (None, "train")] or source.tables()
    if not (rows := rows_from_all_over(chain.from_iterable(table.rows() for table in tables))):
        raise InputError(f"{source.root} has no records.")
    return Sample(rows, tables[0].name if len(tables) == 1 else str(source.root))


def _path_columns(source: Source, sample: Sample) -> list[Column]:
    rows = [Row(source.file_names[file], Origin(file.location)) for file in source.training_files()]
    return [Column(name, rows) for name in FILE_NAMES if name not in sample and len({row[name] for row in rows}) > 1]


def _refuse_several_sets(source: Source, paths: list[Column]) -> None:
    """Refuse training files such as `A_TRAIN.ts` beside `B_TRAIN.ts`, unless they differ only in a number."""
    for column in paths if source.names_state_splits else ():
        if len(names := sorted({cell.strip("0123456789_-. ") for cell in column.cells})) > 1:
            first = source.training_files()[0]
            own = {
                source.split_of(f): f.location
                for f in source.formats
                if source.file_names[f] == source.file_names[first]
            }
            options = {f"task.{split}_path": own[split] for split in ("validation", "test") if split in own}
            cause = (
                f"{source.root} holds several sets: {some_of(names)}. To join them, add task.ignore=[{column.name}]."
            )
            raise MissingOptionError(f"{cause} Otherwise name one.", {"task.path": first.location} | options)


def _refuse_labels_by_position(sample: Sample, roles: Roles) -> None:
    """Refuse a label for each letter or step. Read as a set of labels, it would give any model a perfect score."""
    (input, *_), (target, *_) = roles.input, roles.target
    if mostly(_has_a_label_by_position(row[input], row[target]) for row in sample.rows[:200]):
        cause = f"In {sample.name}, {target} has a label for each position of {input}."
        raise InputError(f"{cause} This task predicts for whole records.")


def _has_a_label_by_position(cell: object, labels: object) -> bool:
    if isinstance(labels, str) and labels.startswith("["):
        labels = labels.replace(",", " ").split()
    if not isinstance(labels, list | np.ndarray) or not isinstance(cell, str | list | np.ndarray):
        return False
    lengths = (len(cell), len(cell.split())) if isinstance(cell, str) else getattr(cell, "shape", [len(cell)])
    return len(labels) > 3 and len(labels) in lengths


def _input_codec(columns: list[Column], roles: Roles, options: InputOptions) -> InputCodec:
    kinds, first = {column.kind for column in columns} - {"empty"}, columns[0]
    if roles.time:
        return Series(channels=len(columns), max_length=options.max_length)
    if roles.takes_more_steps or (kinds == {"number"} and len(columns) > 1):
        return Series(channels=1, max_length=options.max_length)
    if kinds == {"array"}:
        return _series(columns, options)
    if kinds & {"array", "media"} and len(columns) > 1:
        raise InputError(f"These columns cannot be one input: {some_of([column.name for column in columns])}.")
    if kinds == {"media"}:
        return _media(first, options)
    if any(isinstance(item, Media) for cell in first.cells if isinstance(cell, list) for item in cell):
        raise InputError(f"The column {first.name!r} holds a list of files, and must hold one.")
    if first.cells and mostly(isinstance(cell, str) and " " not in cell and media_kind(cell) for cell in first.cells):
        raise InputError(
            f"The column {first.name} lists files. Put those in a folder per class, and name the one above."
        )
    letters = None if kinds - {"dna", "protein"} or not kinds else "protein" if "protein" in kinds else "dna"
    return Text(letters=letters, max_length=options.max_length)


def _media(column: Column, options: InputOptions) -> InputCodec:
    files = [cell for cell in column.cells if isinstance(cell, Media)]
    kind = media_kind(files[0].name) or ("audio" if is_audio(files[0].read()) else "image")
    if kind == "image":
        return Image(size=options.size, patch=options.patch)
    if kind == "audio":
        return Audio(stride=options.stride, max_length=options.max_length)
    texts = [Row({"text": file.read()[:1000].decode(errors="replace")}, Origin(file.name)) for file in files]
    return Text(letters="dna" if Column("text", texts).kind == "dna" else None, max_length=options.max_length)


def _series(columns: list[Column], options: InputOptions) -> Series:
    arrays = [[array for row in column.rows if (array := array_in(row, column.name)).size] for column in columns]
    grids = [array.shape for own in arrays for array in own if array.ndim == 2 and not isinstance(array, TimeFirst)]
    channels_first = _has_channels_first(grids) if options.channels_first is None else options.channels_first
    firsts = [own[0] if own else np.empty(0) for own in arrays]
    turned = [array.T if channels_first and not isinstance(array, TimeFirst) else array for array in firsts]
    channels = sum(array.shape[1] if array.ndim == 2 else 1 for array in turned)
    return Series(channels=channels, channels_first=channels_first, max_length=options.max_length)


def _has_channels_first(shapes: list[tuple[int, ...]]) -> bool:
    """Take for time the axis that varies, or that is several times the other."""
    if not shapes:
        return False
    first_varies, second_varies = (len({shape[axis] for shape in shapes}) > 1 for axis in (0, 1))
    if first_varies or second_varies:
        return not first_varies
    rows, columns = shapes[0]
    if max(rows, columns) >= TIME_OVER_CHANNELS * min(rows, columns) or min(rows, columns) == 1:
        return columns > rows
    cause = f"Each record has the shape {shapes[0]}. With {rows} channels, task.channels_first is true, and else false."
    raise MissingOptionError(cause, {"task.channels_first": columns > rows})
