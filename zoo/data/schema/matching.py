"""Check a table against a schema. Every file is read through here, in training and afterwards."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Literal

from zoo.data.codecs.text import Text
from zoo.data.schema.long_tables import LongTables
from zoo.data.schema.rules import MIN_STEPS, numbered
from zoo.data.schema.sample import ID_NAME, MIN_PROTEIN, Column, Sample, first_rows
from zoo.data.schema.schema import USUAL_NAMES, Roles, Schema
from zoo.data.sources.rows import UNNAMED, Row, plain_name
from zoo.data.sources.source import Table
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of

Purpose = Literal["train", "score", "predict"]
USUAL_INPUTS = (*USUAL_NAMES["input"], "file")
USUAL_TARGETS = (*USUAL_NAMES["target"], "y", "description")


def matched_rows(tables: Iterable[Table], schema: Schema, purpose: Purpose) -> Iterator[tuple[Row, Roles]]:
    """Yield each record with the roles of its table's own columns, and with the split that its table states."""
    series = LongTables(has_tags=schema.targets is not None and schema.targets.is_by_position)
    for table in tables:
        rows = iter(table.rows())
        if not (head := first_rows(rows)):
            if purpose != "train" or table.split in ("validation", "test"):
                raise InputError(f"{table.name} has no records.")
            continue
        roles = match(Sample(head, table.name), schema, purpose)
        for row in chain(head, rows):
            row.split = row.split or table.split
            if roles.time:
                series.add(row, roles)
            else:
                yield row, roles
    yield from series.records()


def match(sample: Sample, schema: Schema, purpose: Purpose) -> Roles:
    """Return the schema's roles under this table's column names. Raise an error that names any missing column."""
    roles = schema.roles
    if roles.time and not all(name in sample for name in (*roles.id, *roles.time)):
        if all(name in sample for name in roles.input):
            raise _lacks(sample, (*roles.id, *roles.time), "Name this file's columns with task.id= and task.time=.")
        roles = replace(roles, time=())  # its series may come as arrays
    roles = replace(roles, input=_inputs(sample, schema), id=tuple(name for name in roles.id if name in sample))
    if purpose != "train" and isinstance(schema.inputs, Text) and schema.inputs.letters == "protein":
        _refuse_dna(sample, roles.input, schema.inputs)
    if purpose == "predict":
        return replace(roles, target=(), scored=(), split=(), group=())
    if purpose == "score" and not all(name in sample for name in roles.group) and not schema.inputs.media:
        fix = f"Name the column with task.group=COLUMN. If all groups are new, add task.ignore=[{roles.group[0]}]."
        raise _lacks(sample, roles.group, fix)
    if purpose == "score" and not all(name in sample for name in roles.scored):
        fix = f"Name the column with task.scored=COLUMN. To score all positions, add task.ignore=[{roles.scored[0]}]."
        raise _lacks(sample, roles.scored, fix)
    return replace(
        roles,
        target=_targets(sample, roles, purpose, schema.targets.is_by_position) if schema.targets else (),
        split=roles.split if purpose == "train" else (),
    )


def _inputs(sample: Sample, schema: Schema) -> tuple[str, ...]:
    """Find the input by its names, or else the only columns that can stand in for it."""
    roles, has_no_header = schema.roles, all(map(UNNAMED.fullmatch, sample.names))
    others = set(map(plain_name, roles.columns)) - set(map(plain_name, roles.input))
    free = [column for key, column in sample.columns.items() if has_no_header or key not in others]
    steps = numbered([column.name for column in free])
    if has_no_header and len(sample.columns) == len(roles.input):  # it has nothing but the input
        return tuple(sample.names)
    if (
        roles.takes_more_steps
        and steps
        and all(plain_name(a) == plain_name(b) for a, b in zip(steps, roles.input, strict=False))
    ):
        return tuple(steps)
    is_shifted = has_no_header and len(roles.input) > 1 and len(sample.columns) > len(set(roles.columns))
    if all(name in sample for name in roles.input) and not is_shifted:
        return roles.input
    stand_ins = [column.name for column in free if _can_stand_in(column, sample, schema)]
    if len(stand_ins) == 1:
        return (stand_ins[0],)
    reads_an_array = len(roles.input) == 1 and getattr(schema.inputs, "channels", 0) == 1
    if reads_an_array and not has_no_header and len(steps) == len(free) >= MIN_STEPS:  # with its steps as columns
        return tuple(steps)
    raise _lacks(
        sample,
        roles.input,
        "Name the column with task.input=COLUMN, or add task.header=false if the file has no header.",
    )


def _can_stand_in(column: Column, sample: Sample, schema: Schema) -> bool:
    """Test whether a column holds the run's kind of input and can be nothing else, or has another usual name."""
    trained = schema.roles.input
    if "array" in schema.inputs.column_kinds or len(trained) > 1:
        return column.kind == "array" and "array" in schema.inputs.column_kinds
    is_all_there_is = len(sample.columns) == 1 or bool(sample.rows[0].origin.description)
    is_usual = plain_name(column.name) in USUAL_NAMES["input"] or column.kind == "media"
    return column.kind in schema.inputs.column_kinds or (
        is_usual and (is_all_there_is or plain_name(trained[0]) in USUAL_INPUTS)
    )


def _refuse_dna(sample: Sample, columns: tuple[str, ...], inputs: Text) -> None:
    """Refuse DNA in the place of proteins. The bases are letters of amino acids too, so no record would be at fault."""
    cells = (cell for name in columns for cell in sample[name].cells if isinstance(cell, str))
    letters = "".join(inputs.normalised(cell[:1000]) for cell in cells).replace("U", "T")
    if len(letters) >= MIN_PROTEIN and set(letters) - {"N"} == set("ACGT"):
        raise InputError(f"{sample.name} holds DNA or RNA, and this run reads proteins. Translate it first.")


def _targets(sample: Sample, roles: Roles, purpose: Purpose, are_tags: bool) -> tuple[str, ...]:
    """Find the target by its name. One usual name stands in for another, as a header's description does for `label`."""
    if all(name in sample for name in roles.target):
        return roles.target
    origin, known = sample.rows[0].origin, set(map(plain_name, roles.columns))
    unknown = [name for name in sample.names if plain_name(name) not in known]
    by_format = [origin.target] if are_tags else [origin.target, origin.description]
    usual = [name for name in unknown if plain_name(name) in USUAL_NAMES["target"] or name in by_format]
    if len(roles.target) == len(usual) == 1 and plain_name(roles.target[0]) in USUAL_TARGETS:
        return (usual[0],)
    is_unlabelled = all(map(ID_NAME.fullmatch, unknown)) and not any(name in sample for name in roles.target)
    if purpose == "train" and (is_unlabelled or origin.description):
        return roles.target  # its records are skipped with a warning, as those of a competition's test file
    fix = "Rename the file's target column, or give zoo eval task.target=COLUMN."
    is_genome = are_tags and set(sample.names) <= {"id", "sequence", origin.description}
    raise _lacks(sample, roles.target, "Give the genome's annotation as task.annotation=FILE." if is_genome else fix)


def _lacks(sample: Sample, wanted: tuple[str, ...], fix: str) -> InputError:
    missing = some_of([name for name in wanted if name not in sample] or wanted)
    return InputError(
        f"{sample.name} needs the column {missing}, as in training. It has {some_of(sample.names, 20)}. {fix}"
    )
