"""Weka's ARFF, with a column for each attribute. A relational attribute, as in the UEA archive, is a series."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from zoo.data.sources.rows import Origin, ReadOptions, Row, TimeFirst
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines


class _Lines:
    """A file's lines as SciPy takes them. It counts them, since SciPy's errors do not say where they arose."""

    read = None  # by which SciPy knows an open file

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines, self.number = enumerate(lines, 1), 0
        self.of_records: list[int] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.number, line = next(self.lines)
        if line.strip()[:1] not in "@%":
            self.of_records.append(self.number)
        return f"{line.strip()}\n"


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    from scipy.io import arff

    lines = _Lines(read_lines(path, options.encoding))
    try:
        records, about = arff.loadarff(lines)
    except InputError:
        raise
    except (arff.ArffError, IndexError, NotImplementedError, StopIteration, ValueError) as error:
        reads = "Attributes must be numeric, nominal or relational, with a value for each on every line."
        raise InputError(f"{path}, line {lines.number} cannot be read as ARFF ({error}). {reads}") from None
    names = about.names()
    origin = Origin(str(path), ".", target=names[-1] if about.types()[-1] == "nominal" else None)  # Weka's rule
    for line, record in zip(lines.of_records[len(lines.of_records) - len(records) :], records, strict=True):
        yield Row(dict(zip(names, map(_cell, record.tolist()), strict=True)), origin, f"line {line}")


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return None if value == b"?" else value.decode()
    if isinstance(value, np.ndarray):  # a line for each channel
        return structured_to_unstructured(value).T.view(TimeFirst)
    return value
