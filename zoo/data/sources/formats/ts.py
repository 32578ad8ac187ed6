"""Read the `.ts` format of the UEA and UCR archives: a record on each line, with colons between channels and label."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.sources.rows import Origin, ReadOptions, Row, TimeFirst
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines

STAMPED = re.compile(r"\(([^(),]*+),([^()]*+)\)")  # (time, value)


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    header: dict[str, str] = {}
    origin = Origin(str(path), ".", target="label")
    for number, line in enumerate(map(str.strip, read_lines(path, options.encoding)), 1):
        if line.startswith("@"):
            key, *values = line[1:].lower().split() or [""]
            header[key] = values[0] if values else ""
        elif line and not line.startswith(("#", "%")):
            row = Row({}, origin, f"line {number}")
            if "data" not in header:
                raise InputError(f"{row.where} stands before @data, and is no comment.")
            fields = (_without_stamps(line, row) if header.get("timestamps") == "true" else line).split(":")
            if "true" in (header.get("classlabel"), header.get("targetlabel")):
                row.cells["label"] = fields.pop().strip()
            elif not fields[-1] and str(len(fields)) != header.get("dimensions"):  # where the label would stand
                fields.pop()
            row.cells["series"] = _series(fields, row)
            yield row


def _series(fields: list[str], row: Row) -> np.ndarray:
    try:
        channels = [np.array((field or "?").replace("?", "nan").split(","), dtype=np.float64) for field in fields]
    except ValueError as error:
        raise InputError(f"{row.where} has a value that is not a number ({error}).") from None
    if not channels:
        raise InputError(f"{row.where} needs a series, a colon and a label.")
    series = np.full((max(map(len, channels)), len(channels)), np.nan)
    for number, channel in enumerate(channels):
        series[: len(channel), number] = channel
    return series.view(TimeFirst)


def _without_stamps(line: str, row: Row) -> str:
    """Drop a line's time stamps. Refuse them unless they are evenly spaced and the same in every channel."""
    stamps, values = [stamp.strip() for stamp, _ in STAMPED.findall(line)], STAMPED.sub(r"\2", line)
    steps = stamps[: values.partition(":")[0].count(",") + 1]
    try:
        is_numeric = all(stamp.replace(".", "", 1).isdecimal() for stamp in steps)
        gaps = np.diff(np.array(steps, np.float64 if is_numeric else "datetime64[ns]")).astype(np.float64)
    except ValueError as error:
        raise InputError(f"{row.where} has a time stamp that is no number or date ({error}).") from None
    is_aligned = stamps == steps * (len(stamps) // max(len(steps), 1))
    if not is_aligned or (gaps <= 0).any() or not np.allclose(gaps, gaps[:1]):
        raise InputError(f"{row.where} has time stamps that are not evenly spaced. Resample its series.")
    return values
