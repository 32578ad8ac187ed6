"""Read FASTA and FASTQ. A header's parts become columns, from which the target is chosen as in a table.

>ID CLASS            id, description
>ID|A|B              id, field2, field3
>ID family=CLASS     id, family
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import MAX_LINE, read_lines, read_text_chunks

ENDINGS = (".fasta", ".fa", ".fna", ".faa", ".fas", ".ffn", ".frn")
PART = 2**22  # letters. A longer sequence, such as a chromosome, comes in several rows
HEADER_OR_COMMENT = re.compile(r"\n[ \t\ufeff]*+([>;#].*)")
NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.?\s-]")
BRACKETED, KEY = re.compile(r"\[([\w-]++)=([^\[\]]*+)\]"), re.compile(r"(?<![\w-])([\w-]++)=")


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    origin = Origin(str(path), description="description")
    row: Row | None = None
    letters = ""
    for line, text, is_header in _headers_and_letters(path, options):
        if is_header:
            if row is not None:
                row.cells["sequence"] = letters
                yield row
            row, letters = Row(header_cells(text[1:]), origin, f"line {line}"), ""
        elif more := _letters(text, path, line):
            if row is None:
                line += text[: -len(text.lstrip())].count("\n")
                raise InputError(f"{path}, line {line} stands before the first header, which starts with '>'.")
            letters += more
            while len(letters) > PART:
                cells, row.cells["sequence"], letters = dict(row.cells), letters[:PART], letters[PART:]
                yield row
                row = Row(cells, origin, row.place, is_continuation=True)
    if row is not None:
        row.cells["sequence"] = letters
        yield row


def read_fastq(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield each read without its qualities."""
    origin = Origin(str(path), description="description")
    lines = enumerate(map(str.strip, read_lines(path, options.encoding)), 1)
    for number, header in lines:
        if not header:
            continue
        rest = [line for _, line in islice(lines, 3)]
        if len(rest) < 3 or header[0] != "@" or rest[1][:1] != "+" or len(rest[0]) != len(rest[2]):
            form = "four lines: @ and a name, the letters, +, and as many qualities"
            raise InputError(f"{path}, line {number} does not start a FASTQ record, which has {form}.")
        cells = header_cells(header[1:]) | {"sequence": _letters(rest[0], path, number + 1)}
        yield Row(cells, origin, f"line {number}")


def header_cells(header: str) -> dict[str, str]:
    header = " ".join(header.split())
    name, _, description = header.partition(" ")
    cells = {}
    if "=" in header:
        _, *pairs = KEY.split(BRACKETED.sub(";", header))
        cells = {key: re.split("[;|]", value)[0].strip() for key, value in zip(pairs[::2], pairs[1::2], strict=True)}
        cells |= {key: value.strip() for key, value in BRACKETED.findall(header)}
        description = KEY.split(BRACKETED.sub("", description))[0]
    cells["id"] = name
    if "|" in name:
        cells |= {f"field{n}": part for n, part in enumerate(name.split("|")[1:], 2) if "=" not in part}
    if description := description.strip(" |;"):
        cells["description"] = description
    return cells


def _headers_and_letters(path: Path, options: ReadOptions) -> Iterator[tuple[int, str, bool]]:
    """Yield each header, and the text between headers in pieces, with the line at which each starts."""
    line, rest = 0, "\n"  # a header is found by the line end before it
    for chunk in chain(read_text_chunks(path, options.encoding), ["\n"]):
        text = rest + chunk
        last = text.rfind("\n")
        may_be_header = last >= 0 and text[last:].lstrip("\n \t\ufeff")[:1] in ">;#"
        text, rest = (text[:last], text[last:]) if may_be_header else (text, "")
        for place, part in enumerate(HEADER_OR_COMMENT.split(text)):
            if place % 2 == 0:
                yield line, part, False
                line += part.count("\n")
            else:
                line += 1
                if part[0] == ">":
                    yield line, part, True
        if len(rest) > MAX_LINE:
            raise InputError(f"{path}, line {line + 1:,} is a header of over {MAX_LINE:,} characters.")


def _letters(text: str, path: Path, line: int) -> str:
    letters = "".join(text.split())
    if not (letters.isascii() and letters.encode().isalpha()) and (stray := NOT_A_RESIDUE.search(text)):
        line += text.count("\n", 0, stray.start())
        raise InputError(f"{path}, line {line} has {stray[0]!r} in a sequence.")
    return letters
