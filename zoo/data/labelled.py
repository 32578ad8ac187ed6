"""Turn cached records with targets into the three splits, or into one split for `zoo eval` on new files."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.data.codecs.tags import Tags
from zoo.data.records import Records
from zoo.data.schema.schema import Schema
from zoo.data.sources.source import Source
from zoo.data.splits import SPLITS, TRAIN, Split
from zoo.data.splitting import holdout
from zoo.data.splitting.history import History
from zoo.data.splitting.spans import by_place
from zoo.data.splitting.splitter import HoldOut, assign_splits
from zoo.data.windows import Windows

HoldOutRule = Callable[[Records, np.ndarray], HoldOut]  # from the records, and the stratum of each


@dataclass(frozen=True)
class Labelled:
    schema: Schema
    splits: dict[str, Split]
    history: History
    train_lengths: np.ndarray


def split_records(
    records: Records, targets: TargetCodec, history: History, rule: HoldOutRule, *, fit: bool
) -> Labelled:
    """Assign the records to splits. With `fit`, for a new run, the codecs take their statistics from training."""
    records.keep_known_targets(targets)
    if fit:
        records.check_groups()
    (cells, codes), stated, inputs = records.usable_targets(), records.stated_splits(), records.schema.inputs
    hold_out = rule(records, targets.strata(cells)[codes])
    splits = assign_splits(records.keys, stated, history, hold_out, records.where)
    rows = [np.flatnonzero(splits == number) for number in range(len(SPLITS))]
    if fit:
        inputs = inputs.fit(map(records.array, rows[TRAIN].tolist()))
        targets = targets.fit(cells, np.stack([np.bincount(codes[own], minlength=len(cells)) for own in rows]))
    return Labelled(
        replace(records.schema, inputs=inputs, targets=targets),
        {name: _examples(records, own, inputs, targets) for name, own in zip(SPLITS, rows, strict=True)},
        history.after(records.keys, stated, splits),
        records.lengths[rows[TRAIN]],
    )


def by_strata(most_validation: int) -> HoldOutRule:
    """Return the rule that holds out a tenth of each stratum, with at most about `most_validation` for validation."""

    def rule(records: Records, strata: np.ndarray) -> HoldOut:
        def hold_out(rows: np.ndarray, unit: np.ndarray, missing: Sequence[int]) -> np.ndarray:
            if records.lie_on_a_genome:
                return by_place(records.keys.spans, records.keys.record, rows, missing)
            return holdout.by_class(unit, records.keys.record[rows], strata[rows], missing, most_validation)

        return hold_out

    return rule


def unseen_records(source: Source, schema: Schema, history: History) -> Split:
    """Return all records of new files that a run can be scored on."""
    assert schema.targets is not None
    records = Records([source], schema, "score")
    records.check_groups()
    records.leave_out(history.has_trained_on(records.keys), "records that were trained on, or whose group was")
    records.keep_known_targets(schema.targets)
    if chosen := int((records.usable & np.isin(records.keys.record, history.validation)).sum()):
        warnings.warn(
            f"{chosen:,} of the scored records are validation records, which chose the weights.", stacklevel=1
        )
    return _examples(records, np.flatnonzero(records.usable), schema.inputs, schema.targets)


def _examples(records: Records, rows: np.ndarray, inputs: InputCodec, targets: TargetCodec) -> Split:
    if isinstance(targets, Tags) and targets.window:
        return Windows(records, rows, inputs, targets).in_a_row()
    return records.as_split(rows, inputs, targets)
