"""Fetch any stretch of a FASTA genome without holding the rest in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.cache import Store, StoredRow, digests_of
from zoo.data.sources.files import File, list_files
from zoo.data.sources.formats import fasta
from zoo.data.sources.rows import ReadOptions
from zoo.data.splitting.spans import Span, origin_of
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of

COMPLEMENT = str.maketrans("ACGTURYKMBDHV", "TGCAAYRMKVHDB")  # S, W and N are their own


class Reference:
    """A Reference holds the sequences of a FASTA file, or of a folder of them. They are cached once, in upper case.

    Unlike a `.fai` index, that serves gzipped files and uneven lines, and writes nothing beside the user's file.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.files = path, fasta_files(path)
        self._store = Store(self.files, ("reference", digests_of(self.files), encoding), lambda: self._parts(encoding))
        self.sizes: dict[str, int] = {}
        self._first_part: dict[str, int] = {}
        self._origins: dict[str, int] = {}
        names, codes = self._store.distinct("name")
        for part, (code, size) in enumerate(zip(codes.tolist(), self._store.numbers("size").tolist(), strict=True)):
            self._first_part.setdefault(names[code], part)
            self.sizes[names[code]] = self.sizes.get(names[code], 0) + size

    def fetch(self, name: str, start: int, end: int) -> str:
        """Return the letters from `start` to before `end`, as far as the sequence has them."""
        start, end = max(start, 0), min(end, self.sizes[name])
        return "".join(
            self._store.array(self._first_part[name] + offset // fasta.PART, np.uint8)[
                max(start - offset, 0) : end - offset
            ]
            .tobytes()
            .decode()
            for offset in range(start - start % fasta.PART, end, fasta.PART)
        )

    def span(self, name: str, start: int, end: int) -> Span:
        if name not in self._origins:
            self._origins[name] = origin_of(name, self.fetch(name, 0, fasta.PART))
        return self._origins[name] + start, self._origins[name] + end

    def check_has(self, name: str, end: int, where: str) -> None:
        """Refuse a place that is not on the genome. `where` names the line that states it."""
        if name not in self.sizes:
            has = f"{self.path} does not have. It has {some_of(list(self.sizes))}."
            raise InputError(
                f"{where} is on the chromosome {name!r}, which {has} "
                "Use the same chromosome names in both files, or leave such lines out."
            )
        if end > self.sizes[name]:
            cause = f"{where} reaches base {end:,} of {name}, which has {self.sizes[name]:,} in {self.path}."
            raise InputError(f"{cause} The two files may be of different assemblies.")

    def _parts(self, encoding: str | None) -> Iterator[StoredRow]:
        seen = set()
        for file in self.files:
            for row in fasta.read(file.path, ReadOptions(encoding=encoding)):
                if row["id"] in seen and not row.is_continuation:
                    raise InputError(f"{row.where} is a second sequence named {row['id']!r}. Give each its own name.")
                seen.add(row["id"])
                yield {"values": row["sequence"].upper().encode(), "size": len(row["sequence"]), "name": row["id"]}


def fasta_files(path: Path) -> list[File]:
    files = [file for file in list_files(path) if path.is_file() or file.suffix in fasta.ENDINGS]
    if not files:
        raise InputError(f"{path} has no FASTA file.")
    return files


def reverse_complement(letters: str) -> str:
    return letters.translate(COMPLEMENT)[::-1]
