"""Find which positions decided a prediction, by changing each in turn and running the model again.

For letters, that is in silico mutagenesis. It needs no gradients, and so sees n-grams and both strands as the run does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.analysis.batched import one_by_one
from zoo.analysis.predict import Predictor
from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.data.codecs.series import Series
from zoo.data.codecs.tags import Tags
from zoo.data.codecs.text import BLANK, Text
from zoo.data.schema.schema import Roles
from zoo.data.sources.memory import Data
from zoo.data.sources.rows import Row, TimeFirst
from zoo.runs.model import Model
from zoo.tasks.reading import SchemaReader
from zoo.utils.errors import InputError, check_positive, unknown
from zoo.utils.formatting import transient_progress

MAX_TOKENS = 2**22  # the most to read for one record. Beyond that, neighbouring positions are changed together
MAX_POSITIONS = 20_000  # of a record on a page
MUTATIONS = {"dna": ("ACGT", (1, 2, 3)), "protein": ("ACDEFGHIKLMNPQRSTVWY", (4, 8, 12, 16))}  # letters, and shifts


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    records: int = 20  # from the start of the files
    target: str | None = None  # the class, label or number to explain. None takes the predicted one
    position: int | None = None  # for a run of `tag`, counted from 1. None takes the middle


class Explanation(NamedTuple):
    name: str
    kind: str  # "dna", "protein", "words", "characters" or "series"
    units: Any  # the letters or the words, or a series as (steps, channels)
    first: int  # the number of the first of them in the record, from 1
    effects: np.ndarray  # by how much the target's score falls when each is changed
    block: int  # the positions that were changed together
    prediction: str
    target: str


class _Record(NamedTuple):
    """A _Record holds a record as units that can be changed: letters, words or time steps."""

    kind: str
    units: Any
    encode: Callable[[Any], tuple[np.ndarray, np.ndarray | None]]  # from units to tokens, and for tags where each is


def explanations(predictor: Predictor, data: Sequence[Data], options: ExplainOptions) -> list[Explanation]:
    """Explain the first records that are not empty."""
    model, reader = predictor
    check_positive(records=options.records, position=options.position)
    if not isinstance(reader, SchemaReader) or reader.schema.targets is None or reader.schema.inputs.media:
        raise InputError("zoo explain needs a run of classify, regress or tag on letters, text or series.")
    inputs, targets = reader.schema.inputs, reader.schema.targets
    if options.position and not targets.is_by_position:
        raise InputError("position= chooses a tag, and this run predicts for whole records. Leave it out.")
    if options.target is not None and options.target not in targets.names:
        raise unknown("target", options.target, targets.names)
    rows = _joined(named for source in data for named in reader.rows(source))
    records = ((name, row, _as_units(row, roles.input, inputs, targets)) for name, row, roles in rows)
    chosen = islice((named for named in records if len(named[2].units)), options.records)
    with transient_progress() as progress:
        found = [
            _explain(model, inputs, targets, *named, options)
            for named in progress.track(chosen, description="Explaining")
        ]
    if not found:
        raise InputError("The files have no records.")
    return found


def _joined(rows: Iterator[tuple[str, Row, Roles]]) -> Iterator[tuple[str, Row, Roles]]:
    """Join the parts in which a chromosome is read."""
    for _, own in groupby(rows, key=lambda named: (named[0], named[1].where)):
        (name, row, roles), *later = own
        if later and later[0][1].is_continuation:
            row.cells["sequence"] += "".join(part["sequence"] for _, part, _ in later)
            later = []
        yield from [(name, row, roles), *later]


def _as_units(row: Row, columns: Sequence[str], inputs: InputCodec, targets: TargetCodec) -> _Record:
    def encoded(cells: dict[str, Any]) -> tuple[np.ndarray, np.ndarray | None]:
        changed = Row(cells, row.origin, row.place)
        if isinstance(targets, Tags):
            (array, _), firsts = inputs.positions(changed, list(cells), targets.by_word)
            return array, firsts
        return inputs.encode(changed, list(cells)).array, None

    if isinstance(inputs, Series):
        return _Record(
            "series", inputs.encode(row, columns).array, lambda steps: encoded({"series": steps.view(TimeFirst)})
        )
    assert isinstance(inputs, Text)
    by_word = (
        targets.by_word if isinstance(targets, Tags) else not inputs.letters and " " in inputs.text_in(row, columns)
    )
    parts = [inputs.units(row, column, by_word)[: inputs.max_length] for column in columns]
    ends = np.cumsum([len(part) for part in parts]).tolist()

    def of_units(units: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
        cells = (units[start:end] for start, end in zip([0, *ends], ends, strict=False))
        return encoded(
            {column: cell if by_word else "".join(cell) for column, cell in zip(columns, cells, strict=True)}
        )

    return _Record(
        inputs.letters or ("words" if by_word else "characters"),
        parts[0] if len(parts) == 1 else [unit for part in parts for unit in part],
        of_units,
    )


def _explain(
    model: Model,
    inputs: InputCodec,
    targets: TargetCodec,
    name: str,
    row: Row,
    record: _Record,
    options: ExplainOptions,
) -> Explanation:
    units, place, first = record.units, 0, 0
    if isinstance(targets, Tags):
        if (place := (options.position or len(units) // 2 + 1) - 1) >= len(units):
            raise InputError(f"{row.where} has {len(units):,} positions, so position= can be at most that.")
        size = min(targets.window or len(units), len(units))
        while True:  # a word may have several tokens
            first = max(min(place - size // 2, len(record.units) - size), 0)
            units = record.units[first : first + size]
            if not targets.window or size == 1 or len(record.encode(units)[0]) <= targets.window:
                break
            size -= max(size // 8, 1)
        place -= first
    if len(units) > MAX_POSITIONS:
        raise InputError(
            f"{row.where} has {len(units):,} positions, and at most {MAX_POSITIONS:,} are explained. Cut the record."
        )
    units, changes = list(units) if isinstance(units, str) else units, _changes(record.kind, inputs)
    block = -(-len(units) * len(changes) * len(record.encode(units)[0]) // MAX_TOKENS)

    def variants() -> Iterator[Any]:
        yield units
        for start in range(0, len(units), block):
            for change in changes:
                changed = units.copy()
                changed[start : start + block] = change(units[start : start + block])
                yield changed

    results = one_by_one(
        model, model.outputs, inputs, ((firsts, array) for array, firsts in map(record.encode, variants()))
    )
    outputs = torch.stack([own if firsts is None else own[firsts[place]].clone() for firsts, own in results])
    if not outputs.isfinite().all():
        raise InputError(f"The prediction for {row.where} is not finite, as for values far beyond those of training.")
    scores = _scores(outputs, targets)
    predicted = int(scores[0].argmax()) if targets.primary.is_share else 0
    number = predicted if options.target is None else targets.names.index(options.target)
    effects = (scores[0, number] - scores[1:, number]).view(-1, len(changes)).mean(1).repeat_interleave(block)
    prediction = ", ".join(targets.describe(outputs[0], targets.names))
    prediction += f" at position {first + place + 1:,}" * targets.is_by_position
    return Explanation(
        name, record.kind, units, first + 1, effects[: len(units)].numpy(), block, prediction, targets.names[number]
    )


def _changes(kind: str, inputs: InputCodec) -> list[Callable[[Any], Any]]:
    """Return the ways in which some neighbouring units are replaced. Their effects are averaged."""
    if isinstance(inputs, Series):
        return [lambda steps: inputs.mean]
    if kind not in MUTATIONS:
        has_bytes = isinstance(inputs, Text) and inputs.tokenizer is None  # then the other words keep their places
        return [
            lambda units: [
                BLANK * (len(unit.encode(errors="replace")) if has_bytes and kind == "words" else 1) for unit in units
            ]
        ]
    letters, shifts = MUTATIONS[kind]

    def shifted(shift: int) -> Callable[[Any], Any]:
        table = dict(zip(letters, letters[shift:] + letters[:shift], strict=True))
        return lambda units: [table.get(unit, unit) for unit in units]

    return list(map(shifted, shifts))


def _scores(outputs: Tensor, targets: TargetCodec) -> Tensor:
    """Return each class's or label's log-odds, which do not saturate as a probability does, or else the numbers."""
    outputs = targets.to_units(outputs).double()
    if targets.name != "classification":
        return outputs
    is_own = torch.eye(outputs.shape[1], dtype=torch.bool)
    return outputs - torch.stack([outputs.masked_fill(own, -torch.inf).logsumexp(1) for own in is_own], dim=1)
