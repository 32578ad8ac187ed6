"""Define the row that a reader yields for each record, and the options with which a file is read."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.data.sources.files import File, list_files
from zoo.data.sources.numbers import DecimalMark
from zoo.utils.io import read_bytes

UNNAMED = re.compile(r"column\d+")  # the columns of a table without a header


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """ReadOptions say how to read a file. A format, encoding or header that is None is detected from the file."""

    format: str | None = None
    encoding: str | None = None
    header: bool | None = None
    known: frozenset[str] = frozenset()  # the plain names of columns, by which a header is found
    reference: Path | None = None  # the genome of a BED file
    annotation: Path | None = None  # the features of a FASTA genome
    features: tuple[str, ...] = ()  # the kinds of those that are tagged

    @property
    def companions(self) -> list[File]:
        """Return the files of the reference genome and the annotation, which are read beside the data itself."""
        return [file for path in (self.reference, self.annotation) if path for file in list_files(path)]

    def with_features(self, features: str | Sequence[str] | None) -> "ReadOptions":
        return replace(self, features=(features,) if isinstance(features, str) else tuple(features or ()))

    def as_key(self) -> tuple[object, ...]:
        """Return a value whose `repr` is the same in every process."""
        return self.format, self.encoding, self.header, sorted(self.known), self.companions, self.features

    def knowing(self, names: Iterable[str]) -> "ReadOptions":
        return replace(self, known=self.known | set(map(plain_name, names)))


class Media(NamedTuple):
    """A Media holds an image, a clip or a document, as its bytes or its path."""

    name: str  # of its file, which may be unknown
    content: bytes | Path
    encoding: str | None = None  # of a document

    def read(self) -> bytes:
        return read_bytes(self.content) if isinstance(self.content, Path) else self.content


class Coded(NamedTuple):
    """A Coded holds a tag for each position, as an index into `names`, or -1 for no tag."""

    names: Sequence[str]
    codes: np.ndarray


class TimeFirst(np.ndarray):
    """A TimeFirst is a series whose file format states that its axes are (steps, channels)."""


@dataclass(frozen=True)
class Origin:
    """An Origin holds what the rows of a file have in common."""

    file: str
    decimal: DecimalMark = "probably a point"
    target: str | None = None  # the column that the format itself keeps for the label
    description: str | None = None  # the column of a header's free text, which may be the label


@dataclass(slots=True)
class Row:
    cells: dict[str, Any]  # by column
    origin: Origin
    place: str = ""  # in the file, such as "line 7"
    split: str | None = None  # where the file or its name states one
    group: str | None = None  # where a folder or a file's name states one, such as a speaker
    twin: str | None = None  # shared by files that differ only in their ending
    start: bytes | None = None  # of a series in a long table, by which it is known after it has grown
    span: tuple[int, int] = (0, 0)  # where it lies on a genome, as `zoo.data.splitting.spans` counts
    is_continuation: bool = False  # a later part of a sequence that is too long to hold at once
    _by_plain_name: Mapping[str, Any] | None = field(default=None, repr=False)

    @property
    def where(self) -> str:
        return f"{self.origin.file}, {self.place}" if self.place else self.origin.file

    def __getitem__(self, column: str) -> Any:
        """Return a cell, however this row spells the column's name, or None."""
        if column in self.cells:
            return self.cells[column]
        if self._by_plain_name is None:
            self._by_plain_name = {plain_name(name): cell for name, cell in self.cells.items()}
        return self._by_plain_name.get(plain_name(column))


@lru_cache(maxsize=2**18)
def plain_name(column: str) -> str:
    """Return a column's name without what differs between spellings: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", column).strip().casefold())
