"""Parse the lines of BED and GFF files, by the BED v1 and GFF3 specifications. GTF has the columns of GFF."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from zoo.utils.errors import InputError
from zoo.utils.io import ending, read_lines

BED_ENDINGS = (".bed", ".bed3", ".bed6", ".bed12", ".bedgraph", ".narrowpeak", ".broadpeak")
GFF_ENDINGS = (".gff", ".gff3", ".gtf")
NO_BED_DATA = re.compile(r"#|(track|browser)\s|\S+\s+\w*start\s+\w*(end|stop)\b", re.IGNORECASE)
STRANDS = {"+": "+", "-": "-", ".": "", "?": "", "*": "", "": ""}  # R writes * for none


class Feature(NamedTuple):
    chromosome: str
    start: int
    end: int
    kind: str  # GFF's type or BED's name, or empty
    strand: str  # "+", "-" or empty
    fields: list[str]  # as written
    where: str


def read_features(path: Path, encoding: str | None) -> Iterator[Feature]:
    """Yield the features of an annotation. A BED12 line gives a feature for each of its blocks, such as exons."""
    if ending(path.name) in GFF_ENDINGS:
        return read_gff(path, encoding)
    if ending(path.name) not in BED_ENDINGS:
        endings = "a name that ends in .gff, .gff3, .gtf or .bed"
        raise InputError(f"{path} needs {endings}, since GFF counts its bases from 1 and BED from 0.")
    return (block for feature in read_bed(path, encoding) for block in _blocks(feature))


def read_bed(path: Path, encoding: str | None) -> Iterator[Feature]:
    for where, line in numbered_lines(path, encoding):
        if NO_BED_DATA.match(line):
            continue
        if len(fields := split_fields(line)) < 3:
            raise InputError(f"{where} is not BED, which has a chromosome, a start and an end, with tabs between.")
        start, end = whole_number(fields[1], "start", where), whole_number(fields[2], "end", where)
        if start > end:
            raise InputError(f"{where} ends before it starts. On either strand, the start is the lower number.")
        name, _, strand, *_ = (*fields[3:], "", "", "")
        yield Feature(fields[0], start, end, "" if name == "." else name, _strand(strand, where), fields, where)


def read_gff(path: Path, encoding: str | None) -> Iterator[Feature]:
    lines = takewhile(lambda pair: not pair[1].startswith(("##FASTA", ">")), numbered_lines(path, encoding))
    for where, line in lines:
        if line.startswith("#"):
            continue
        if len(fields := split_fields(line)) < 8:
            raise InputError(f"{where} is not GFF, which has nine columns with tabs between.")
        first, last = whole_number(fields[3], "start", where), whole_number(fields[4], "end", where)
        if not 1 <= first <= last:
            raise InputError(
                f"{where} runs from {first} to {last}. GFF counts from 1, and the start is the lower number."
            )
        yield Feature(unquote(fields[0]), first - 1, last, fields[2], _strand(fields[6], where), fields, where)


def numbered_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def split_fields(line: str) -> list[str]:
    """Split a line at its tabs, or else at its spaces. R and spreadsheets put quotes around text."""
    return [field.strip(' "') for field in line.split("\t" if "\t" in line else None)]


def whole_number(field: str, what: str, where: str) -> int:
    if not (field.isdecimal() and len(field) < 12):
        raise InputError(f"{where}: the {what} is {field[:40]!r}, and must be a whole number in plain digits.")
    return int(field)


def _strand(field: str, where: str) -> str:
    if field not in STRANDS:
        raise InputError(f"{where}: the strand is {field[:40]!r}, and must be +, - or a full stop for none.")
    return STRANDS[field]


def _blocks(feature: Feature) -> Iterator[Feature]:
    if len(feature.fields) < 12:
        yield feature
        return
    count, sizes, offsets = (
        [whole_number(part, "list of blocks", feature.where) for part in field.rstrip(",").split(",")]
        for field in feature.fields[9:12]
    )
    if not count == [len(sizes)] == [len(offsets)] or feature.start + offsets[-1] + sizes[-1] != feature.end:
        raise InputError(f"{feature.where}: columns 10 to 12 are not BED's blocks. If they are your own, cut them off.")
    for size, offset in zip(sizes, offsets, strict=True):
        yield feature._replace(start=feature.start + offset, end=feature.start + offset + size)
