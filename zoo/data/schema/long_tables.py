"""Read long tables, in which the rows of an id, in order of time, are the steps of one series."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from zoo.data.codecs.cells import number_in, to_label
from zoo.data.codecs.series import as_read
from zoo.data.schema.schema import Roles
from zoo.data.sources.numbers import to_number
from zoo.data.sources.rows import Row
from zoo.utils.errors import InputError

FIRST_STEPS = 4


@dataclass
class _Series:
    first: Row  # it holds the cells that are the same at every step
    roles: Roles
    steps: "array[float]" = field(default_factory=lambda: array("d"))  # the time and the channels of each, in a row
    tags: list[list[str | None]] = field(default_factory=list)  # the cells of each step that are no channels


class LongTables:
    """LongTables collects rows by id. They may come in any order, and from several files of one split."""

    def __init__(self, *, has_tags: bool) -> None:
        self.has_tags = has_tags  # whether the target changes from step to step
        self._series: dict[tuple[object, ...], _Series] = {}

    def add(self, row: Row, roles: Roles) -> None:
        if None in (parts := [to_label(row[column]) for column in roles.id]):
            raise InputError(f"{row.where} has no {roles.id[parts.index(None)]}, so it belongs to no series.")
        name = " ".join(map(str, parts))
        key = name, row.split, row.cells.get("file_name"), row.cells.get("folder_name")
        series = self._series.get(key) or self._series.setdefault(key, _Series(Row({}, row.origin, row.place), roles))
        if self.has_tags:
            series.tags.append([to_label(row[column]) for column in (*roles.target, *roles.scored)])
        for column in (*roles.id, *(() if self.has_tags else roles.target), *roles.split, *roles.group):
            if (value := to_label(row[column])) is None:
                continue
            if (earlier := to_label(series.first.cells.setdefault(column, row[column]))) != value:
                cause = f"{row.where}: {column} is {value!r}, and {earlier!r} in an earlier row of {name!r}."
                raise InputError(f"{cause} It must be the same throughout a series.")
        series.first.split = row.split
        series.steps.extend([_time_in(row, roles.time[0]), *(number_in(row, column) for column in roles.input)])

    def records(self) -> Iterator[tuple[Row, Roles]]:
        """Yield a row for each series, with an array in each column of the input."""
        for (name, *_), series in self._series.items():
            row, roles = series.first, series.roles
            steps = np.array(series.steps).reshape(-1, 1 + len(roles.input))
            steps = steps[order := steps[:, 0].argsort(kind="stable")]
            for place, column in enumerate((*roles.target, *roles.scored) if self.has_tags else ()):
                row.cells[column] = [series.tags[step][place] for step in order.tolist()]
            if not np.diff(steps[:, 0]).all():
                cause = f"{row.where} starts the series {name!r}, which has two rows of one {roles.time[0]}."
                raise InputError(f"{cause} Give each channel its own column, or name more columns as task.id=[a,b].")
            row.start = f"{name} ".encode(errors="replace") + as_read(steps[:FIRST_STEPS, 1:])
            row.cells |= dict(zip(roles.input, steps[:, 1:].T, strict=True))
            yield row, replace(roles, time=())


def _time_in(row: Row, column: str) -> float:
    cell = row[column]
    try:
        if not math.isnan(time := to_number(cell, row.origin.decimal)):
            return time
    except ValueError:
        pass
    try:
        text = str(cell).strip()
        moment = datetime.fromisoformat(f"1970-01-01 {text}" if text[2:3] == ":" else text)
    except ValueError:
        forms = "a number, or a date or time such as 2031-05-04 09:30:00"
        raise InputError(f"{row.where}: {column} is {str(cell)[:40]!r}, and must be {forms}.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
