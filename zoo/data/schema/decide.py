"""Decide the schema of a new run, from a sample of its training data."""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from zoo.data.cache import remembered
from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.data.codecs.tags import Tags, items_in
from zoo.data.codecs.text import Text
from zoo.data.schema.input_kinds import InputOptions, choose_input_codec
from zoo.data.schema.rules import GROUP_NAME, assign_roles, differs_in_words, states_a_split
from zoo.data.schema.sample import Column, Sample, first_rows, mostly, sample_of
from zoo.data.schema.schema import USUAL_NAMES, Roles, Schema
from zoo.data.schema.suggestions import decided_or_asked
from zoo.data.sources.corpus import ENDINGS
from zoo.data.sources.files import NOTES, list_files
from zoo.data.sources.formats import parquet
from zoo.data.sources.names import partition_values
from zoo.data.sources.rows import ReadOptions, plain_name
from zoo.data.sources.source import FILE_NAMES, Source, table_formats
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of


def decide_schema(
    source: Source, asked: Roles, options: InputOptions, targets: TargetCodec | None, base: Schema | None = None
) -> Schema:
    """Return the roles and the codecs, before these are fitted. Columns keep the roles that they had in `base`."""
    inherited = Roles() if base is None else replace(base.roles, ignore=())
    if base is not None and (base.targets is None or targets is None or _kind_of(base.targets) != _kind_of(targets)):
        inherited = replace(inherited, target=())
    if inherited.takes_more_steps:
        inherited = replace(inherited, input=())
    if both := set(map(plain_name, asked.input)) & set(map(plain_name, asked.target)):
        raise InputError(f"The column {both.pop()} cannot be both an input and a target.")
    has_tags = targets is not None and targets.is_by_position
    if not has_tags:
        inherited = replace(inherited, scored=())
    is_regression = targets is not None and not targets.primary.is_share

    def decide() -> dict[str, object]:
        sample = _training_sample(source, inherited.columns)
        paths = None if targets is None else _path_columns(source, sample)
        assign = partial(assign_roles, sample, inherited=inherited, paths=paths, has_tags=has_tags)
        roles = decided_or_asked(assign, asked, sample, is_regression=is_regression)
        if paths is not None:
            _refuse_several_sets(source, [column for column in paths if column.name not in roles.columns])
        inputs = choose_input_codec(sample, roles, options)
        if isinstance(targets, Tags):
            return Schema(roles, inputs, replace(targets, by_word=_are_tags_by_word(sample, roles, inputs))).to_dict()
        if targets is not None and not is_regression:
            _refuse_labels_by_position(sample, roles)
        return Schema(roles, inputs, targets).to_dict()

    key = str(source.root), source.options.as_key(), asked, inherited, options, targets
    return Schema.from_dict(remembered(source.files, key, decide))


def holds_plain_text(root: Path, options: ReadOptions) -> bool:
    """Test whether a language model should read a path as plain text, and not as records."""
    files = [file for file in list_files(root) if root.is_file() or not NOTES.fullmatch(file.name)]
    tables = table_formats(files, options)
    if parquets := [file.path for file in files if file.suffix == ".parquet" and parquet.text_column(file.path)]:
        sample = Sample(first_rows(parquet.read(parquets[0], options)), str(root))
        is_partitioned = any(partition_values(file.name) for file in tables)
        is_named = any(name in USUAL_NAMES["target"] or GROUP_NAME.fullmatch(name) for name in sample.columns)
        return not (is_partitioned or is_named or any(map(states_a_split, sample.columns.values())))
    texts = [file for file in files if file.suffix in ENDINGS and file not in tables]
    if texts and sum(file.size for file in texts) < sum(file.size for file in tables):
        fix = "Add task.as_text=true to read the text, or task.as_text=false for the records."
        raise InputError(f"{root} holds text, such as {texts[0].name}, and records, such as {min(tables).name}. {fix}")
    return bool(texts) or not tables


def _kind_of(targets: TargetCodec) -> tuple[bool, bool]:
    return targets.primary.is_share, targets.is_by_position


def _are_tags_by_word(sample: Sample, roles: Roles, inputs: InputCodec) -> bool:
    """Test whether a text's tags go with its words. They do unless most records have one for each character."""
    if not isinstance(inputs, Text) or inputs.letters:
        return False
    rows = [row for row in sample.rows[:200] if row[roles.target[0]] is not None]

    def fitting(by_word: bool) -> int:
        counts = (len(inputs.units(row, roles.input[0], by_word)) for row in rows)
        return sum(len(items_in(row[roles.target[0]], n, by_word)) == n for row, n in zip(rows, counts, strict=True))

    return fitting(by_word=True) >= fitting(by_word=False)


def _training_sample(source: Source, known: list[str]) -> Sample:
    """Sample the training files, which may have more columns than the others."""
    tables = [table for table in source.tables(known) if table.split in (None, "train")] or source.tables(known)
    rows = chain.from_iterable(table.rows() for table in tables)
    if not (sample := sample_of(rows, tables[0].name if len(tables) == 1 else str(source.root))).rows:
        raise InputError(f"{source.root} has no records.")
    return sample


def _path_columns(source: Source, sample: Sample) -> list[Column]:
    cells = {name: [source.file_names[file][name] for file in source.training_files()] for name in FILE_NAMES}
    return [Column(name, own) for name, own in cells.items() if name not in sample and len(set(own)) > 1]


def _refuse_several_sets(source: Source, paths: list[Column]) -> None:
    """Refuse training files such as `A_TRAIN.ts` beside `B_TRAIN.ts`, unless they differ only in a number."""
    for column in paths if source.names_state_splits else ():
        if differs_in_words(column):
            names, first = sorted(set(column.cells)), source.training_files()[0]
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
        raise InputError(f"{cause} This task predicts for whole records. For those labels, use task=tag.")


def _has_a_label_by_position(cell: object, labels: object) -> bool:
    if isinstance(labels, str) and labels.startswith("["):
        labels = labels.replace(",", " ").split()
    if not isinstance(labels, list | np.ndarray) or not isinstance(cell, str | list | np.ndarray):
        return False
    lengths = (len(cell), len(cell.split())) if isinstance(cell, str) else getattr(cell, "shape", [len(cell)])
    return len(labels) > 3 and len(labels) in lengths
