"""Check the rows of some sources against a schema, encode them, and keep them in the cache as records."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.data.cache import Store, StoredRow
from zoo.data.codecs.base import InputCodec, TargetCodec, too_long
from zoo.data.codecs.cells import label_in, to_label
from zoo.data.schema.matching import Purpose, matched_rows
from zoo.data.schema.schema import FOLDERS, Roles, Schema
from zoo.data.sources.rows import Row
from zoo.data.sources.source import Source
from zoo.data.splits import LEFT_OUT, Split
from zoo.data.splitting.history import Keys
from zoo.data.splitting.holdout import hashed
from zoo.data.splitting.stated import NUMBERS, stated_split, without_eval
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of

LONG_LINE = 40  # bytes, which two texts do not share by chance
FITTED = ("mean", "std", "levels")  # fields of a codec that play no part in what is stored


class Records:
    """Records holds the encoded rows of some sources. With `only`, other classes are skipped before decoding."""

    def __init__(
        self, sources: Sequence[Source], schema: Schema, purpose: Purpose = "train", only: Sequence[str] | None = None
    ) -> None:
        self.schema, self.purpose, self.only = schema, purpose, only
        self._tables = {source: source.tables(schema.roles.known_names) for source in sources}
        data = [(s.fingerprint, s.split, str(s.root), s.options.as_key()) for s in sources]
        inputs = {name: value for name, value in schema.to_dict()["inputs"].items() if name not in FITTED}
        reading = type(self).__name__, schema.roles, inputs, schema.targets and schema.targets.stored_form
        self.files = [file for source in sources for file in source.files]
        self.key = data, reading, purpose, only
        self.store = Store(self.files, self.key, self._stored_rows)
        self.usable, self.lengths = np.ones(len(self.store), bool), self.store.numbers("length")
        if schema.targets is not None:
            self.leave_out(~self.store.numbers("has_target"), f"records without a target in {schema.roles.target[0]}")
        self.leave_out(self.lengths == 0, f"records without an input in {schema.roles.input[0]}")

    @cached_property
    def keys(self) -> Keys:
        names, codes = self.groups
        groups = np.array([hashed(b"group " + name.lower()) if name else 0 for name in names])[codes]
        record, twin, whole, line, file = map(self.store.numbers, ("record", "twin", "whole", "line", "file"))
        spans = np.stack([self.store.numbers("start"), self.store.numbers("end")], axis=1)
        return Keys(record, groups, twin, whole, (line, file), spans)

    @cached_property
    def groups(self) -> tuple[list[bytes], np.ndarray]:
        """Return the names of the groups, and the index of each record's group. An empty name means no group."""
        return self.store.distinct("group")

    @cached_property
    def targets(self) -> tuple[list[bytes], np.ndarray]:
        """Return the distinct targets, and the index of each record's target among them."""
        return self.store.distinct("target")

    @property
    def lie_on_a_genome(self) -> bool:
        """Test whether places on a genome decide the split: most bases have a place, and no record has a group."""
        spans = self.keys.spans
        return (spans[:, 1] - spans[:, 0]).sum() > self.lengths.sum() / 2 and not self.keys.group.any()

    def stated_splits(self) -> np.ndarray:
        return np.where(self.usable, without_eval(self.store.numbers("split")), LEFT_OUT).astype(np.int8)

    def array(self, row: int) -> np.ndarray:
        return self.schema.inputs.unpack(self.store.array(row, np.uint8))

    def where(self, row: int) -> str:
        return self.store.cell("where", int(row)).decode(errors="replace")

    def leave_out(self, flags: np.ndarray, what: str) -> None:
        if len(rows := np.flatnonzero(flags & self.usable)):
            warnings.warn(f"Skipped {what}: {len(rows):,}, such as {self.where(rows[0])}.", stacklevel=1)
            self.usable[rows] = False
        if not self.usable.any():
            raise InputError(f"The data has only {what}.")

    def check_groups(self) -> None:
        """Refuse a record without a group, if the schema has a column of groups."""
        if not self.schema.roles.group or self.schema.inputs.media:
            return
        is_blank = self.usable & (self.keys.group == 0)
        if is_blank.any():
            column, example = self.schema.roles.group[0], self.where(int(is_blank.argmax()))
            cause = f"{is_blank.sum():,} records have no {column}, such as {example}, so groups cannot be kept apart."
            raise InputError(f"{cause} Give every row its {column}, also where cells are merged.")

    def usable_targets(self) -> tuple[list[bytes], np.ndarray]:
        """Return the distinct targets of the usable records, and the index of each record's target among them."""
        cells, codes = self.targets
        used = np.unique(codes[self.usable])
        return [cells[code] for code in used.tolist()], np.searchsorted(used, codes).clip(max=len(used) - 1)

    def keep_known_targets(self, codec: TargetCodec) -> None:
        cells, codes = self.usable_targets()
        is_known = np.zeros(len(cells), bool)
        for code, cell in enumerate(cells):
            try:
                is_known[code] = codec.knows(cell)
            except ValueError as error:
                raise InputError(f"{self.where(int((self.usable & (codes == code)).argmax()))} {error}.") from None
        others = [cell.decode() for cell, known in zip(cells, is_known, strict=True) if not known]
        self.leave_out(~is_known[codes], f"records of other classes ({some_of(others)}) than {some_of(codec.names)}")

    def as_split(self, rows: np.ndarray, inputs: InputCodec, targets: TargetCodec) -> Split:
        cells, codes = self.targets

        def get(chosen: Tensor) -> Batch:
            padded, mask = inputs.collate([self.array(row) for row in chosen.tolist()])
            return Batch(padded, targets.collate([cells[code] for code in codes[chosen.numpy()].tolist()]), mask)

        lengths = self.lengths[self.usable]
        everything = Split(len(codes), get, None if lengths.min() == lengths.max() else torch.tensor(self.lengths))
        return everything.select(torch.from_numpy(rows))

    def encoded(self, row: Row, roles: Roles) -> Iterator[dict[str, Any]]:
        """Yield what is stored of a row: `values`, `length`, `target`, and the keys of its input."""
        assert self.schema.targets is not None
        if row.is_continuation:
            if not self.schema.inputs.max_length:
                raise too_long(row)
            return
        (array, as_read), target = self.schema.targets.encode_record(
            row, self.schema.inputs, roles.input, roles.target, roles.scored
        )
        stored = {"values": array.tobytes(), "length": self.schema.inputs.length(array), "target": target or b""}
        line = longest_line_key(as_read) if array.dtype.kind == "u" and array.ndim == 1 else 0
        whole = hashed(row.start) if row.start else 0
        if stored["length"] == self.schema.inputs.max_length:  # records that are cut alike count as duplicates
            stored["twin"] = hashed(array.tobytes())
        if other := self.schema.inputs.other_strand(as_read):  # a reverse complement counts as a duplicate
            stored["twin"], line = hashed(min(as_read, other)), hashed(other)
        yield stored | {"has_target": target is not None, "record": hashed(as_read), "whole": whole, "line": line}

    def _stored_rows(self) -> Iterator[StoredRow]:
        by_folders = FOLDERS not in self.schema.roles.ignore
        for source, tables in self._tables.items():
            file_keys = {
                file.location: hashed(digest) for file, digest in zip(source.files, source.digests, strict=True)
            }
            has_targets = False
            for row, roles in matched_rows(tables, self.schema, self.purpose):
                if self.only is not None and (to_label(row[roles.target[0]]) or "").casefold() not in self.only:
                    continue
                group = label_in(row, roles.group[0]) if roles.group else None
                shared = {
                    "split": NUMBERS[source.split] if source.split else stated_split(row, roles.split),
                    "group": (group or (by_folders and row.group) or "").encode(errors="replace"),
                    "twin": hashed(row.twin.encode(errors="replace")) if row.twin and by_folders else 0,
                    "file": file_keys.get(row.origin.file, 0),
                    "start": row.span[0],
                    "end": row.span[1],
                    "where": row.where.encode(errors="replace"),
                }
                for stored in self.encoded(row, roles):
                    has_targets = has_targets or stored.get("has_target", True)
                    yield shared | stored
            if source.split and not has_targets:
                target = self.schema.roles.target[0]
                raise InputError(
                    f"{source.root} has no {target}, so it cannot be scored. zoo predict labels such a file."
                )


def longest_line_key(text: bytes) -> int:
    """Hash the longest line of a record of several lines, which is how a run on plain text would know the record.

    Return 0 for a single line, or if the longest line is so short that it could recur by chance.
    """
    if b"\n" not in text or len(line := max(text.split(b"\n"), key=len).strip()) < LONG_LINE:
        return 0
    return hashed(line)
