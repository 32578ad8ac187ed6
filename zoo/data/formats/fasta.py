"""FASTA. A header's parts become columns, from which the target is chosen as in a table.

>ID CLASS            id, description
>ID|A|B              id, field2, field3
>ID family=CLASS     id, family
"""

import re
from collections.abc import Iterator
from pathlib import Path

from zoo.data.rows import Row
from zoo.utils.errors import InputError
from zoo.utils.io import MAX_LINE, read_lines

ATTRIBUTE = re.compile(r"\[?(\w+)=(.*?)\]?(?=[\s;|]+\[?\w+=|$)")
NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.?-]")


def read(path: Path) -> Iterator[Row]:
    header, start, size = None, 0, 0
    parts: list[str] = []
    for number, line in enumerate(read_lines(path), 1):
        line = line.strip().lstrip("\ufeff")
        if line.startswith(">"):
            if header is not None:
                yield _row(header, "".join(parts), path, start)
            header, start, parts, size = line[1:].strip(), number, [], 0
        elif line and not line.startswith((";", "#")):
            if header is None:
                raise InputError(f"{path}, line {number} stands before the first header, which starts with '>'.")
            parts.append("".join(line.split()))
            if stray := NOT_A_RESIDUE.search(parts[-1]):
                raise InputError(f"{path}, line {number} has {stray[0]!r} in a sequence.")
            if (size := size + len(parts[-1])) > MAX_LINE:
                raise InputError(f"{path}, line {start} starts a sequence of over {MAX_LINE:,} letters. Split it.")
    if header is not None:
        yield _row(header, "".join(parts), path, start)


def _row(header: str, sequence: str, path: Path, line: int) -> Row:
    name, _, description = " ".join(header.split()).partition(" ")
    cells = {"id": name, "sequence": sequence} | {f"field{n}": part for n, part in enumerate(name.split("|")[1:], 2)}
    attributes = dict(ATTRIBUTE.findall(header))
    if description := ATTRIBUTE.split(description)[0].strip(" |;"):
        cells["description"] = description
    return Row(attributes | cells, str(path), f"line {line}")
