"""CoNLL: a line for each word, and a blank line after each sentence, which is a record."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_lines

NO_WORD = re.compile(r"-DOCSTART-|# (id |[\w.]+ ?= ?\S|newdoc|newpar)")  # a word may be # itself
UNIVERSAL = ("text", "lemma", "upos", "xpos", "feats", "head", "deprel")  # CoNLL-U's columns after its first
UNIVERSAL_ID = re.compile(r"\d+([-.]\d+)?")


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield lists in `text`, `column2` and so on, with `label` for the last. CoNLL-U has its own names."""
    width = 0
    lines = enumerate(read_lines(path, options.encoding), 1)
    for _, sentence in groupby(lines, key=lambda pair: not pair[1].strip()):
        words = [(number, _fields(line)) for number, line in sentence if line.strip() and not NO_WORD.match(line)]
        if not words:
            continue
        width = width or len(words[0][1])
        for number, fields in words:
            if len(fields) != width:
                cause = f"{path}, line {number} has {len(fields)} columns, and the first word has {width}."
                raise InputError(f"{cause} Each line needs a word and its tags.")
        place, rows = f"line {words[0][0]}", [fields for _, fields in words]
        if width == 10 and all(UNIVERSAL_ID.fullmatch(fields[0]) for fields in rows):
            rows = [
                [fields[1], *(cell if cell != "_" else "" for cell in fields[2:])]
                for fields in rows
                if fields[0].isdecimal()
            ]  # not 1-2 or 1.1
            yield Row(
                dict(zip(UNIVERSAL, map(list, zip(*rows, strict=True)), strict=False)),
                Origin(str(path), target="upos"),
                place,
            )
        else:
            names = ["text", *(f"column{n}" for n in range(2, width)), "label"]
            yield Row(dict(zip(names, map(list, zip(*rows, strict=True)), strict=False)), Origin(str(path)), place)


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line.lstrip(" "))
