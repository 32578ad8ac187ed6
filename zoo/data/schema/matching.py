"""Checking a table against a schema. Every file is read through here, in training and afterwards."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Literal

from zoo.data.schema.long_tables import LongTables
from zoo.data.schema.rules import MIN_STEPS, numbered
from zoo.data.schema.sample import Sample, first_rows
from zoo.data.schema.schema import USUAL_NAMES, Roles, Schema
from zoo.data.sources.rows import UNNAMED, Row, plain_name
from zoo.data.sources.source import Table
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of

Purpose = Literal["train", "score", "predict"]
USUAL_INPUTS = (*USUAL_NAMES["input"], "file")
USUAL_TARGETS = (*USUAL_NAMES["target"], "y", "description")


def matched_rows(tables: Iterable[Table], schema: Schema, purpose: Purpose) -> Iterator[tuple[Row, Roles]]:
    """Yield each record with the roles of its table's own columns, and with the split that its table states."""
    series = LongTables()
    for table in tables:
        rows = iter(table.rows())
        if not (head := first_rows(rows)):
            if purpose != "train" or table.split in ("validation", "test"):
                raise InputError(f"{table.name} has no records.")
            continue
        roles = match(Sample(head, table.name), schema, purpose, is_held_out=table.split in ("validation", "test"))
        for row in chain(head, rows):
            row.split = row.split or table.split
            if roles.time:
                series.add(row, roles)
            else:
                yield row, roles
    yield from series.records()


def match(sample: Sample, schema: Schema, purpose: Purpose, *, is_held_out: bool) -> Roles:
    """Return the schema's roles under this table's names. A column that is needed and missing is named."""
    roles = schema.roles
    if roles.time and not all(name in sample for name in (*roles.id, *roles.time)):
        if all(name in sample for name in roles.input):
            raise _lacks(sample, (*roles.id, *roles.time), "Name its own with task.id= and task.time=.")
        roles = replace(roles, time=())  # its series may come as arrays
    roles = replace(roles, input=_inputs(sample, schema), id=tuple(name for name in roles.id if name in sample))
    if purpose == "predict":
        return replace(roles, target=(), split=(), group=())
    if not all(name in sample for name in roles.group) and not schema.inputs.media:
        cause = f"{sample.name} has no column {roles.group[0]}, which keeps each group in one split."
        if purpose == "score":
            raise MissingOptionError(f"{cause} Are all its groups new to the run?", {"task.ignore": list(roles.group)})
        if not is_held_out:
            raise InputError(f"{cause} Add it, or move the file away.")
    return replace(roles, target=_targets(sample, roles, purpose), split=roles.split if purpose == "train" else ())


def _inputs(sample: Sample, schema: Schema) -> tuple[str, ...]:
    """Find the input by its name. Only a column that can be nothing else may stand in under another."""
    roles, codec = schema.roles, schema.inputs
    others = set(map(plain_name, roles.columns)) - set(map(plain_name, roles.input))
    has_places = bool(UNNAMED.fullmatch(roles.input[0]))  # without a header, a name is only a place
    if has_places and len(roles.input) > 1 and len(sample.columns) == len(roles.input):
        return tuple(sample.names)
    if roles.takes_more_steps and not has_places and roles.input[0] in sample:
        steps = numbered([*roles.input, *(name for name in sample.names if plain_name(name) not in others)])
        steps = [name for name in {plain_name(name): name for name in steps}.values() if name in sample]
        shared = min(len(steps), len(roles.input))
        if list(map(plain_name, steps[:shared])) == list(map(plain_name, roles.input[:shared])):
            return tuple(steps)
    is_too_wide = has_places and len(roles.input) > 1 and len(sample.columns) > len(set(roles.columns))
    if all(name in sample for name in roles.input) and not is_too_wide:
        return roles.input
    free = [column for key, column in sample.columns.items() if has_places or key not in others]
    fitting = [column.name for column in free if column.kind in codec.column_kinds]
    if len(roles.input) == 1 and "array" not in codec.column_kinds:
        usual = [c.name for c in free if plain_name(c.name) in USUAL_NAMES["input"] or c.kind == "media"]
        is_all_there_is = len(sample.columns) == 1 or sample.rows[0].origin.description
        if plain_name(roles.input[0]) in USUAL_INPUTS or is_all_there_is:
            fitting = usual or fitting
    if len(roles.input) == 1 and sample.names == ["column1"]:
        return ("column1",)
    if len(fitting) == 1 and (len(roles.input) == 1 or "array" in codec.column_kinds):
        return (fitting[0],)
    is_bare = all(map(UNNAMED.fullmatch, sample.names))
    if getattr(codec, "channels", 0) == 1 and len(free) >= MIN_STEPS:  # the steps of a series, as columns
        if is_bare and len(sample.columns) == len(roles.input):
            return tuple(sample.names)
        if not is_bare and len(roles.input) == 1 and len(steps := numbered([c.name for c in free])) == len(free):
            return tuple(steps)
    raise _lacks(sample, roles.input, "If it has the input under another name, add task.input=COLUMN.")


def _targets(sample: Sample, roles: Roles, purpose: Purpose) -> tuple[str, ...]:
    """Find the target by its name. One usual name stands in for another, as a header's description does for `label`."""
    if all(name in sample for name in roles.target):
        return roles.target
    origin = sample.rows[0].origin
    usual = [name for name in (*USUAL_NAMES["target"], origin.target, origin.description) if name and name in sample]
    if len(roles.target) == 1 and plain_name(roles.target[0]) in USUAL_TARGETS and len(set(usual)) == 1:
        return (usual[0],)
    if purpose == "train" and not any(name in sample for name in roles.target):
        return roles.target  # its records are skipped, with a warning, as those of an unlabelled test file
    raise _lacks(sample, roles.target, "If it has the target under another name, add task.target=COLUMN.")


def _lacks(sample: Sample, wanted: tuple[str, ...], fix: str) -> InputError:
    missing = some_of([name for name in wanted if name not in sample] or wanted)
    return InputError(
        f"{sample.name} needs the column {missing}, as in training. It has {some_of(sample.names, 20)}. {fix}"
    )
