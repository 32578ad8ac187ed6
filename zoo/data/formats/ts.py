"""The `.ts` format of the UEA and UCR archives: a case a line, with colons between channels and label."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.rows import Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines

COLUMN = "series"  # (L, channels)


def read(path: Path) -> Iterator[Row]:
    header: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if line.startswith("@"):
            key, *values = line[1:].lower().split() or [""]
            header[key] = values[0] if values else ""
        elif line and not line.startswith(("#", "%")):
            if "data" not in header:
                raise InputError(f"{path}, line {number} stands before @data, and is no comment.")
            if header.get("timestamps") == "true":
                raise InputError(f"{path} has time stamps. Resample its series to even steps.")
            is_labelled = "true" in (header.get("classlabel"), header.get("targetlabel"))
            yield _row(line.split(":"), is_labelled, path, number)


def _row(fields: list[str], is_labelled: bool, path: Path, line: int) -> Row:
    row = Row({"label": fields.pop().strip()} if is_labelled else {}, str(path), f"line {line}")
    try:
        channels = [np.array(field.replace("?", "nan").split(","), dtype=np.float64) for field in fields]
    except ValueError as error:
        raise InputError(f"{row.where} has a value that is not a number ({error}).") from None
    if not channels:
        raise InputError(f"{row.where} needs a series, a colon and a label.")
    series = np.full((max(map(len, channels)), len(channels)), np.nan)
    for number, channel in enumerate(channels):
        series[: len(channel), number] = channel
    row.cells[COLUMN] = series
    return row
