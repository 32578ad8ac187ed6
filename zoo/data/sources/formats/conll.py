"""Read CoNLL, which has a line for each word and a blank line after each sentence. A sentence is a record."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines

NO_WORD = re.compile(r"-DOCSTART-|# (id |[\w.]+ ?= ?\S|newdoc|newpar)")  # a word may be # itself
UNIVERSAL = ("", "text", "lemma", "upos", "xpos", "feats", "head", "deprel", "", "")  # CoNLL-U's columns
UNIVERSAL_ID = re.compile(r"\d+([-.]\d+)?")


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each sentence, with lists in `text`, `column2` and so on, and the last column in `label`.

    The columns of CoNLL-U keep their own names, such as `upos`.
    """
    names: list[str] = []
    for words in _sentences(path, options):
        names = names or _column_names([fields for _, fields in words])
        for number, fields in words:
            if len(fields) != len(names):
                cause = f"{path}, line {number} has {len(fields)} columns, and the first word has {len(names)}."
                raise InputError(f"{cause} Each line needs a word and its tags.")
        rows, is_universal = [fields for _, fields in words], "upos" in names
        if is_universal:  # ids such as 1-2 and 1.1 are no words, and _ is no tag
            rows = [
                [*row[:2], *("" if cell == "_" else cell for cell in row[2:])] for row in rows if row[0].isdecimal()
            ]
        cells = {name: [row[place] for row in rows] for place, name in enumerate(names) if name}
        yield Row(cells, Origin(str(path), target="upos" if is_universal else None), f"line {words[0][0]}")


def _sentences(path: Path, options: ReadOptions) -> Iterator[list[tuple[int, list[str]]]]:
    """Yield each sentence as a list with the line number and the fields of each word."""
    for _, own in groupby(enumerate(read_lines(path, options.encoding), 1), key=lambda pair: not pair[1].strip()):
        lines = [(number, line) for number, line in own if line.strip() and not NO_WORD.match(line)]
        has_tabs = any("\t" in line for _, line in lines)
        if words := [(n, _fields(line)) for n, line in lines if not (has_tabs and line[0] == "#" and "\t" not in line)]:
            yield words


def _column_names(rows: list[list[str]]) -> list[str]:
    """Name the columns by the first sentence. One that counts the words gets no name, and is not read."""
    width, firsts = len(rows[0]), [row[0] for row in rows]
    if width == len(UNIVERSAL) and all(map(UNIVERSAL_ID.fullmatch, firsts)):
        return list(UNIVERSAL)
    is_counted = width > 2 and any(firsts == [str(start + n) for n in range(len(rows))] for start in (0, 1))
    first = ["", "text"] if is_counted else ["text"]
    return [*first, *(f"column{n}" for n in range(len(first) + 1, width)), "label"][:width]


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))
