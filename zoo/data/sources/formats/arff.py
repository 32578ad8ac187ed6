"""Read Weka's ARFF, with a column for each attribute. A relational attribute, as in the UEA archive, is a series."""

import csv
import html
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from zoo.data.sources.rows import Origin, ReadOptions, Row, TimeFirst
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines


class _Lines:
    """_Lines feeds a file's lines to SciPy and counts them, since SciPy's errors do not name the line."""

    read = None  # by which SciPy knows an open file

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines, self.number = enumerate(lines, 1), 0
        self.of_records: list[tuple[int, int]] = []  # the number of each line, and its count of values

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.number, line = next(self.lines)
        if line.strip()[:1] not in "@%":
            # SciPy takes the quotes from the first record, and Weka quotes only the values that need it.
            quote = next((mark for mark in line if mark in "'\""), "'")
            (values,) = csv.reader(
                [line.strip()], delimiter="," if "," in line else "\t", quotechar=quote, skipinitialspace=True
            )
            self.of_records.append((self.number, len(values)))
            line = ",".join(f'"{value.strip()}"' for value in values)
        return (
            html.escape(line.strip(), quote=False).encode("ascii", "xmlcharrefreplace").decode() + "\n"
        )  # SciPy keeps ASCII


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    from scipy.io import arff

    lines = _Lines(read_lines(path, options.encoding))
    try:
        records, about = arff.loadarff(lines)
    except InputError:
        raise
    except (arff.ArffError, csv.Error, IndexError, NotImplementedError, StopIteration, ValueError) as error:
        reads = "Attributes must be numeric, nominal or relational, with a value for each on every line."
        raise InputError(f"{path}, line {lines.number} cannot be read as ARFF ({error}). {reads}") from None
    names = list(map(html.unescape, about.names()))
    origin = Origin(str(path), ".", target=names[-1] if about.types()[-1] == "nominal" else None)  # Weka's rule
    for (line, count), record in zip(lines.of_records[len(lines.of_records) - len(records) :], records, strict=True):
        if count != len(names):
            raise InputError(f"{path}, line {line} has {count} values, but the header has {len(names)} attributes.")
        yield Row(dict(zip(names, map(_cell, record.tolist()), strict=True)), origin, f"line {line}")


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return None if value == b"?" else html.unescape(value.decode())
    if isinstance(value, np.ndarray):  # a line for each channel
        return structured_to_unstructured(value).T.view(TimeFirst)
    return value
