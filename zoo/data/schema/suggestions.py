"""Suggest options when the role of a column is unclear. The user checks these guesses: nothing here decides a role."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from zoo.data.schema.rules import GROUP_NAME, Doubt
from zoo.data.schema.sample import ID_NAME, Column, Sample
from zoo.data.schema.schema import ROLES, USUAL_NAMES, Roles
from zoo.data.sources.rows import plain_name
from zoo.data.sources.source import FILE_NAMES
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of

Answer = tuple[str, dict[str, Sequence[Column]]]  # the doubt in words, and the columns to add to each role


def decided_or_asked(assign: Callable[[Roles], Roles], asked: Roles, sample: Sample, *, is_regression: bool) -> Roles:
    """Return the roles if the rules decide them. If not, raise one error whose options settle every doubt."""
    doubts, guessed = [], asked
    while True:
        try:
            roles = assign(guessed)
            break
        except Doubt as doubt:
            words, answers = _likeliest_answer(doubt, guessed, sample, is_regression)
        doubts.append(words)
        for role, columns in answers.items():
            usual = [name for name in sample.names if role == "split" and plain_name(name) in USUAL_NAMES[role]]
            before = () if role == "id" else getattr(guessed, role) or usual
            guessed = replace(guessed, **{role: (*before, *(column.name for column in columns))})  # type: ignore[arg-type]
    if not doubts:
        return roles
    changed = [role for role in ROLES if getattr(guessed, role) != getattr(asked, role)]
    cause = f"In {sample.name}, {'; '.join(doubts)}. Its columns are {some_of(sample.names, 20)}."
    hint = " Write several columns as [a,b]. task.ignore skips a column." if len(sample.names) > 3 else ""
    options = {f"task.{role}": _as_option(role, getattr(guessed, role)) for role in changed}
    raise MissingOptionError(f"{cause}{hint} Check this suggestion.", options)


def _likeliest_answer(doubt: Doubt, roles: Roles, sample: Sample, is_regression: bool) -> Answer:
    columns, names = doubt.columns, some_of([column.name for column in doubt.columns], 20)
    # In a long table, the id stays the same from row to row, and the time does not.
    lasting = sorted(filter(_lasts, doubt.left), key=lambda column: (column.name in sample.repeating, _values(column)))
    ids = [c for c in doubt.left if c.name in sample.repeating or GROUP_NAME.fullmatch(plain_name(c.name))] or lasting[
        -1:
    ]
    if doubt.role == "target" and not columns:
        columns = [sample["id"]] if "id" in sample and sample["id"].name in sample.repeating else []
    if doubt.role == "id":
        columns = columns or ids
    if not columns:
        raise InputError(f"{sample.name} has no column for the {doubt.role}, only {some_of(sample.names, 20)}.")
    match doubt.role:
        case "split":
            name = plain_name(columns[0].name)
            has_one = roles.split or any(usual in sample for usual in USUAL_NAMES["split"])
            is_usable = name in ("is_val", "is_dev", "is_validation") or not (has_one or "fold" in name)
            return f"{columns[0].name} may state a split (task.split)", {
                "split" if is_usable else "ignore": columns[:1]
            }
        case "target":
            return f"the target could be {names or 'id'}", {"target": [_likeliest_target(columns, is_regression)]}
        case "scored":
            return f"{columns[0].name} may say which positions are scored", {"scored": columns[:1]}
        case "time":
            times = [column for column in columns if column not in ids]
            has_input = roles.input or any(usual in sample for usual in USUAL_NAMES["input"])
            if ids and times and not has_input:
                words = f"the rows of each {ids[0].name}, in order of {times[0].name}, may be one series"
                return words, {"id": ids[:1], "time": times[:1]}
            words = f"{names} states a time, and the split is random unless a column `split` holds later rows out"
            return words, {"ignore": columns}
        case "id":
            return "task.time needs the column that names each series", {"id": columns[:1]}
        case "group":
            return f"{columns[0].name} may name groups, which must stay in one split", {"group": columns[:1]}
    if doubt.role == "ignore" and not any(column.kind in ("dna", "protein", "array") for column in columns):
        return f"{names} may be no part of the series", {"ignore": columns}
    return "no column is known to be the input", {"input": _likeliest_inputs(columns)}


def _likeliest_target(columns: Sequence[Column], is_regression: bool) -> Column:
    named = [c for c in columns if not ID_NAME.fullmatch(c.name) and not GROUP_NAME.fullmatch(plain_name(c.name))]
    columns = named or columns
    if is_regression:
        return ([column for column in columns if column.kind == "number"] or columns)[-1]
    own = [
        column for column in columns if column.name not in FILE_NAMES and 1 < _values(column) <= len(column.cells) / 4
    ]
    return min(own or columns, key=lambda column: _values(column) if _values(column) > 1 else math.inf)


def _likeliest_inputs(columns: Sequence[Column]) -> list[Column]:
    """Return the longest column, or a pair of texts."""
    texts = [column for column in columns if column.kind != "number" and not ID_NAME.fullmatch(column.name)]
    longest = max(texts or columns, key=_length)
    alike = [c for c in texts if c.kind == longest.kind and _length(c) > max(_length(longest) / 8, 20)]
    return alike if len(alike) == 2 else [longest]


def _lasts(column: Column) -> bool:
    first = list(map(str, column.first_cells))
    return _values(column) > 1 and sum(a != b for a, b in pairwise(first)) < len(first) / 3


def _length(column: Column) -> float:
    return statistics.mean(len(str(cell)) for cell in column.cells[:20])


def _values(column: Column) -> int:
    return len(set(map(str, column.cells)))


def _as_option(role: str, names: Sequence[str]) -> str | list[str]:
    quoted = [name if re.fullmatch(r"[A-Za-z_][\w. ]*", name, re.ASCII) else f'"{name}"' for name in names]
    return quoted if len(quoted) > 1 or role == "ignore" else quoted[0]
