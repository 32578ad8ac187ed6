"""Read the formats with a record on each line and no header: plain text, and the tables of the UCR archive."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    origin = Origin(str(path))
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if line.strip():
            yield Row({"text": line}, origin, f"line {number}")


def read_ucr(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield the label and the steps of each line. The archive has used tabs, commas and spaces between them."""
    origin = Origin(str(path), ".", target="label")
    for row in read(path, options):
        line = row["text"].strip()
        fields = line.split(mark := next((mark for mark in "\t," if mark in line), None))
        try:
            numbers = np.array([field or "nan" for field in fields], dtype=np.float64)
        except ValueError as error:
            fix = "" if mark is None else " For a table of another kind, add task.format=csv."
            raise InputError(f"{row.where} has a value that is not a number ({error}).{fix}") from None
        yield Row({"series": numbers[1:], "label": float(numbers[0])}, origin, row.place)
