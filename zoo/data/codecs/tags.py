"""Encode and score a class for each letter, word or step of a record."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.codecs.base import MAX_LENGTH, Encoded, InputCodec
from zoo.data.codecs.cells import label_in, listed, to_label
from zoo.data.codecs.classes import Classes
from zoo.data.sources.formats.genomes.annotated import kind_and_strand, with_strand
from zoo.data.sources.rows import Coded, Row
from zoo.scoring.metrics import MCC, SPAN_F1, Metric
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.utils.errors import InputError
from zoo.utils.formatting import some_of

SEPARATORS = re.compile(r"\s*+[,;|]\s*|\s+")
IN_A_SPAN = re.compile(r"[BIES]-.+|[BI]")
MAX_TAGS = 2000
OTHER_STRAND = {"+": "-", "-": "+", "": ""}


@dataclass(frozen=True, kw_only=True)
class Tags(Classes):
    """Tags encodes a tag for each position. A word's tag is predicted at its first token.

    The baseline always predicts the commonest tag.

    A stored cell is a line of JSON with its tags, and then runs of tokens: a tag's index or -1, and the run's length.
    """

    by_word: bool = False  # else by letter, or by step
    window: int | None = None  # the tokens of an example, where records are read in windows

    is_by_position = True

    @property
    def remark(self) -> str:
        windows = f", in windows of {self.window:,} tokens" if self.window else ""
        return f", with a tag for each {'word' if self.by_word else 'position'}{windows}"

    @property
    def has_spans(self) -> bool:
        """Test whether the tags are BIO or BIOES tags, which mark where a span begins."""
        return "O" in self.names and all(IN_A_SPAN.fullmatch(name) for name in self.names if name != "O")

    @property
    def mirrored(self) -> list[int]:
        """Return, for each tag, the number of its counterpart on the other strand, such as CDS(-) for CDS(+)."""
        return [self.names.index(_on_other_strand(name)) for name in self.names]

    @property
    def ranking_metrics(self) -> tuple[Metric, ...]:
        return (self.primary, MCC, SPAN_F1) if self.has_spans else (self.primary, MCC)

    def encode_record(
        self, row: Row, inputs: InputCodec, input: Sequence[str], target: Sequence[str], scored: Sequence[str]
    ) -> tuple[Encoded, bytes | None]:
        encoded, tokens = inputs.positions(row, input, self.by_word)
        if inputs.length(encoded.array) > MAX_LENGTH and not self.window:
            raise InputError(f"{row.where} is longer than {MAX_LENGTH:,} tokens. Add task.length=2048 to read windows.")
        if not len(tokens) or (tags := self._by_position(row, target[0], len(tokens))) is None:
            return encoded, None
        codes = np.full(inputs.length(encoded.array), -1, np.int32)
        codes[tokens] = np.where(self._scored(row, scored[0], len(tokens)), tags.codes, -1) if scored else tags.codes
        starts = np.flatnonzero(np.diff(codes, prepend=-2))
        present, runs = np.unique(np.append(-1, codes[starts]), return_inverse=True)
        if len(present) == 1:
            return encoded, None
        names = json.dumps([tags.names[code] for code in present[1:].tolist()])
        table = np.array([runs[1:] - 1, np.diff(starts, append=len(codes))], np.int32)
        return encoded, f"{names}\n".encode() + table.tobytes()

    @property
    def stored_form(self) -> object:
        return "tags", self.by_word

    def labels_in(self, cell: bytes) -> list[str]:
        return json.loads(cell[: cell.index(b"\n")])

    def with_names(self, cells: list[bytes], counts: np.ndarray, columns: Sequence[str]) -> Self:
        names = self.spellings(cells, counts, self.names)
        names = (*names, *(other for name in names if (other := _on_other_strand(name)) not in names))
        if not 2 <= len(names) <= MAX_TAGS:
            cause = f"{columns[0]} has the tags {some_of(names)}, and must have from 2 to {MAX_TAGS:,} different ones."
            raise InputError(cause)
        return replace(self, names=names)

    def knows(self, cell: bytes) -> bool:
        if strays := [name for name in self.labels_in(cell) if self.number_of(name) is None]:
            raise ValueError(f"has the tag {strays[0]!r}, and this run knows only {some_of(self.names)}")
        return True

    def strata(self, cells: list[bytes]) -> np.ndarray:
        return np.zeros(len(cells), np.int64)

    def fit(self, cells: list[bytes], counts: np.ndarray) -> Self:
        trained, *held_out = ({n for row in np.flatnonzero(own) for n in self.numbers_in(cells[row])} for own in counts)
        if unseen := [self.names[number] for number in sorted(set().union(*held_out) - trained)]:
            warnings.warn(f"Training lacks these held-out tags: {some_of(unseen)}.", stacklevel=1)
        return self

    def by_token(self, cell: bytes) -> np.ndarray:
        """Return the number of each token's tag, or `IGNORE_INDEX`."""
        places, lengths = np.frombuffer(cell[cell.index(b"\n") + 1 :], np.int32).reshape(2, -1)
        return np.array([*self.numbers_in(cell), IGNORE_INDEX])[places].repeat(lengths)

    def collate(self, cells: Sequence[bytes]) -> Tensor:
        return padded_tags([self.by_token(cell) for cell in cells])

    def head(self, dim: int) -> nn.Module:
        return nn.Linear(dim, len(self.names))

    def kept_for_report(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a row for each scored position, whose last column says if it is the first of its example."""
        is_scored = targets != IGNORE_INDEX
        kept, true = super().kept_for_report(outputs[is_scored], targets[is_scored])
        return torch.cat([kept, (is_scored.cumsum(1) == 1)[is_scored, None]], dim=1), true

    def report(self, kept: Tensor, targets: Tensor) -> dict[str, Any]:
        scores = super().report(kept, targets)
        for own in scores["details"].values():
            own["baseline_f1"] = 2 * own["examples"] / (own["examples"] + len(targets))  # of always naming that tag
        if self.has_spans:
            starts, commonest = kept[:, -1].nonzero()[1:, 0].numpy(), torch.full_like(targets, int(targets.mode()[0]))
            scores["span_f1"] = self._span_f1(targets, kept[:, 0].long(), starts)
            scores["baseline_span_f1"] = self._span_f1(targets, commonest, starts)
        return scores

    def in_a_line(self, numbers: Sequence[int]) -> str:
        """Join a record's tags into one string, in a form that can be read back as a cell of tags."""
        return self._separator.join(self.names[number] for number in numbers)

    @cached_property
    def _separator(self) -> str:
        if any(" " in name for name in self.names):
            return "|"
        return " " if self.by_word or max(map(len, self.names)) > 1 else ""

    def _span_f1(self, true: Tensor, predicted: Tensor, starts: np.ndarray) -> float:
        """Count a span as found if its type and both its ends are right, as CoNLL's own script does."""
        from seqeval.metrics import f1_score

        names = np.array(self.names, object)
        sides = ([part.tolist() for part in np.split(names[side.numpy()], starts)] for side in (true, predicted))
        return float(f1_score(*sides, zero_division=0))

    def _by_position(self, row: Row, column: str, count: int) -> Coded | None:
        if isinstance(cell := row[column], Coded):
            return cell
        if not isinstance(cell, list | np.ndarray) and label_in(row, column) is None:
            return None
        items = items_in(cell, count, self.by_word)
        spellings = {item: to_label(item) for item in set(items)}
        is_blank = {item: name in (None, str(IGNORE_INDEX)) for item, name in spellings.items()}
        if len(items) < count or not all(is_blank[item] for item in items[count:]):
            unit = "words" if self.by_word else "positions"
            raise InputError(f"{row.where} has {count:,} {unit}, and {len(items):,} values in {column}.")
        names = sorted({name for item, name in spellings.items() if name and not is_blank[item]})
        codes = {item: -1 if is_blank[item] else names.index(name) for item, name in spellings.items()}  # type: ignore[arg-type]
        return Coded(names, np.array([codes[item] for item in items[:count]]))

    def _scored(self, row: Row, column: str, count: int) -> np.ndarray:
        flags = self._by_position(row, column, count)
        if flags is None or not set(flags.names) <= {"0", "1", "true", "false"}:
            raise InputError(f"{row.where}: {column} must have a 0 or a 1 for each position.")
        return np.array([name in ("1", "true") for name in flags.names] + [False])[flags.codes]


def items_in(cell: Any, count: int, by_word: bool) -> list[str]:
    """Split a cell that should have `count` values: a list, words with spaces or commas between, or characters."""
    if (items := listed(cell)) is not None:
        return items
    text = str(cell).strip()
    ways = [text.split(), [part.strip() for part in text.split("|")] if "|" in text else SEPARATORS.split(text)]
    if ways[0] == ways[1] and (not by_word or text.isdecimal()):  # spaces are its only separators
        ways.append(list("".join(ways[0])))
    if len(ways[1]) == count:
        return ways[1]
    return min(ways, key=lambda items: abs(len(items) - count))


def padded_tags(rows: Sequence[np.ndarray]) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True, padding_value=IGNORE_INDEX)


def _on_other_strand(tag: str) -> str:
    kind, strand = kind_and_strand(tag)
    return with_strand(kind, OTHER_STRAND[strand])
