"""Give a language model its text, by split: from plain text, or from the inputs of records."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from zoo.data.cache import Store, StoredRow, remembered
from zoo.data.codecs.base import MAX_LENGTH
from zoo.data.codecs.text import Text, as_read
from zoo.data.records import LONG_LINE, Records, longest_line_key
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources.corpus import Corpus, regrouped
from zoo.data.sources.files import content_digest
from zoo.data.sources.formats.fasta import PART
from zoo.data.sources.rows import Row
from zoo.data.sources.source import Source, joint_fingerprint
from zoo.data.splits import SPLITS, TRAIN
from zoo.data.splitting import holdout
from zoo.data.splitting.history import History, Keys
from zoo.data.splitting.holdout import hashed
from zoo.data.splitting.spans import RANGE, by_place, origin_of
from zoo.data.splitting.splitter import assign_splits

PIECE = 4096  # characters
LARGE_SHARE = 0.1  # of all text
MAX_VALIDATION = 5000  # pieces


class PlainText:
    """PlainText gives a corpus by split, without the held-out lines that earlier runs were trained on."""

    def __init__(self, corpus: Corpus, earlier: History) -> None:
        self.corpus, self.earlier, self.files = corpus, earlier, corpus.files

    def key(self, split: str) -> object:
        """Return what the text of a split depends on."""
        return self.corpus.fingerprint(None), split, split != "train" and self.earlier.fingerprint()

    def chunks(self, split: str) -> Iterator[str]:
        trained = np.setdiff1d(self.earlier.train, np.union1d(self.earlier.validation, self.earlier.test))
        if split == "train" or not len(trained):
            return self.corpus.chunks(split)
        return (_without_lines(chunk, trained) for chunk in self.corpus.chunks(split))

    @cached_property
    def history(self) -> History:
        def rows() -> Iterator[StoredRow]:
            for number, split in enumerate(SPLITS):
                yield from ({"values": _all_keys(chunk).tobytes(), "split": number} for chunk in self.chunks(split))

        store, files = Store(self.files, (self.key("test"), "lines"), rows), self.corpus.training_text_files()
        keys = [[np.empty(0, np.int64)] for _ in SPLITS]
        for row, split in enumerate(store.numbers("split").tolist()):
            keys[split].append(store.array(row, np.int64))
        whole_files = remembered(files, "keys", lambda: [hashed(content_digest(file)) for file in files])
        keys[TRAIN].append(np.array(whole_files, np.int64))  # which may be read as records later
        return self.earlier.then([np.concatenate(own) for own in keys])


class Pieces(Records):
    """Pieces stores the inputs of records as text, in pieces. Each record ends with a line end, and has no label."""

    _whole = _place = 0  # the key of the record that is being read, and how far it has come on a genome

    def encoded(self, row: Row, roles: Roles) -> Iterator[dict[str, Any]]:
        assert isinstance(self.schema.inputs, Text)
        text = self.schema.inputs.text_in(row, roles.input)
        content = text.encode(errors="replace")
        if not row.is_continuation:
            self._whole = hashed(as_read(content, roles.input))
            is_chromosome = self.schema.inputs.letters == "dna" and len(text) > PIECE and not any(row.span)
            self._place = origin_of(str(row["id"]), text) if is_chromosome else 0
        for start in range(0, len(text), PIECE):
            piece = text[start : start + PIECE].encode(errors="replace")
            is_last = start + PIECE >= len(text) and len(text) != PART
            keys = {"record": hashed(piece), "whole": self._whole, "line": longest_line_key(piece)}
            if self._place:
                keys |= {"start": self._place, "end": self._place + len(piece)}
                self._place += len(piece)
            yield {"values": piece + b"\n" * is_last, "length": len(piece)} | keys


class RecordText:
    """RecordText gives records as text, with a line for each. They are split as those of any other task."""

    def __init__(self, sources: Sequence[Source], schema: Schema, earlier: History) -> None:
        self.pieces = pieces = Pieces(sources, replace(schema, inputs=replace(schema.inputs, tokenizer=None)))  # type: ignore[call-arg]
        self.files, self.keys, self.stated = pieces.files, _keeping_records_whole(pieces), pieces.stated_splits()
        self.splits = assign_splits(self.keys, self.stated, earlier, self.hold_out, pieces.where)
        self.history = earlier.after(self.keys, self.stated, self.splits)

    def key(self, split: str) -> object:
        """Return what the text of a split depends on."""
        return self.pieces.key, split, hashlib.sha256(self.splits.tobytes()).hexdigest()

    def chunks(self, split: str) -> Iterator[str]:
        rows = np.flatnonzero(self.splits == SPLITS.index(split)).tolist()
        return regrouped(self.pieces.store.array(row, np.uint8).tobytes().decode() for row in rows)

    def hold_out(self, rows: np.ndarray, unit: np.ndarray, missing: Sequence[int]) -> np.ndarray:
        if self.pieces.lie_on_a_genome and (self.keys.spans[:, 1] % RANGE).max() > MAX_LENGTH:
            return by_place(self.keys.spans, self.keys.record, rows, missing)
        return holdout.by_class(unit, self.keys.record[rows], np.zeros_like(rows), missing, MAX_VALIDATION)


def records_fingerprint(sources: Sequence[Source], roles: Roles, inputs: Text) -> str:
    """Hash records that are read as text. Runs are named by this hash, so its form must not change."""
    split = roles.split[0] if roles.split else None
    columns = f"Columns(inputs={list(roles.input)!a}, targets=[], id=None, split={split!a}, group=None)"
    text = f"({joint_fingerprint(sources)!a}, {columns}, {inputs.letters!a}, {inputs.coder.names!a})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _keeping_records_whole(pieces: Pieces) -> Keys:
    """Return keys that keep the pieces of each record in one split, by giving them the same `twin`.

    A record may still be divided if it is much of the data, or too long for any other task.
    """
    keys = pieces.keys
    _, records = np.unique(keys.whole, return_inverse=True)
    is_large = np.bincount(records, pieces.lengths)[records] > min(LARGE_SHARE * pieces.lengths.sum(), MAX_LENGTH)
    return replace(keys, twin=np.where(is_large, 0, keys.whole))


def _line_keys(text: str) -> np.ndarray:
    """Return the key of each line, as a record with that text has it, or 0 for an empty one."""
    lines = (line.strip() for line in text.replace("\xa0", " ").split("\n"))
    return np.array([hashed(line.encode(errors="replace")) if line else 0 for line in lines], np.int64)


def _all_keys(text: str) -> np.ndarray:
    """Return the key of each line. A line of only letters also gets the keys it would have as protein and as DNA."""
    words = "\n".join(line for line in text.split("\n") if line.strip().isalpha()).upper()
    return np.concatenate([_line_keys(own) for own in (text, words, words.replace("U", "T"))])


def _without_lines(text: str, trained: np.ndarray) -> str:
    """Drop the lines with these keys. A short one stays unless it follows such a line: it may recur by chance."""
    kept, follows, keys = [], False, _line_keys(text)
    are_seen = trained[np.searchsorted(trained, keys).clip(max=len(trained) - 1)] == keys
    for line, is_seen in zip(text.split("\n"), are_seen.tolist(), strict=True):
        if not (is_seen and (follows or len(line) >= LONG_LINE)) and (line.strip() or not follows):
            kept.append(line)
        follows = is_seen if line.strip() else follows
    return "\n".join(kept)
