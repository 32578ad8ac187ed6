"""Assign the records of any task to splits. Duplicates and groups stay together, and nothing trained on is held out."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from zoo.data.splits import LEFT_OUT, SPLITS, TEST, TRAIN, VALIDATION
from zoo.data.splitting.history import History, Keys
from zoo.data.splitting.holdout import units
from zoo.data.splitting.spans import overlap
from zoo.utils.errors import InputError

# From some records, the unit of each, and the splits that are missing, to the split of each.
HoldOut = Callable[[np.ndarray, np.ndarray, Sequence[int]], np.ndarray]


def assign_splits(
    keys: Keys, stated: np.ndarray, history: History, hold_out: HoldOut, where: Callable[[int], str]
) -> np.ndarray:
    """Return the split of each record.

    Args:
        keys: The hashes that identify the records.
        stated: The split that the user gave each record, which is `TRAIN` where none was given, or `LEFT_OUT`.
        history: What earlier runs were trained on and held out.
        hold_out: The rule that fills the missing splits from the records that are new.
        where: A function that gives a record's file and line, for messages.
    """
    if np.array_equal(history.digest, keys.digest(stated)):
        return history.splits
    splits, usable = stated.copy(), stated != LEFT_OUT
    missing = [split for split in (VALIDATION, TEST) if split not in stated]
    copies = units([keys.record * usable, keys.twin * usable])
    unit = units([copies + 1, keys.group * usable])

    def warn(message: str, flags: np.ndarray) -> None:
        if len(rows := np.flatnonzero(flags)):
            warnings.warn(f"{message.format(f'{len(rows):,}')}, such as {where(rows[0])}.", stacklevel=1)

    was_trained_on = np.isin(unit, unit[usable & history.has_trained_on(keys)])
    warn(
        "Not scored: {} held-out records that were trained on before, or whose group was",
        was_trained_on & (splits > TRAIN),
    )
    splits[was_trained_on & (splits > TRAIN)] = LEFT_OUT
    warn(
        "{} validation records are in the test split too",
        (splits == VALIDATION) & np.isin(copies, copies[splits == TEST]),
    )
    is_copy = (splits == TRAIN) & np.isin(copies, copies[splits > TRAIN])
    is_related = (splits == TRAIN) & ~is_copy & (keys.group != 0) & np.isin(keys.group, keys.group[splits > TRAIN])
    if is_related.sum() > (splits == TRAIN).sum() / 2:
        cause = f"Your own split has most groups on both sides, such as that of {where(int(is_related.argmax()))}."
        raise InputError(f"{cause} If that is meant, leave task.group out, and name their column in task.ignore.")
    warn("Not trained on: {} copies of held-out records", is_copy)
    warn("Not trained on: {} records of held-out groups", is_related)
    splits[is_copy | is_related] = LEFT_OUT

    is_open = (splits == TRAIN) & ~was_trained_on
    held_out_before = np.where(is_open, history.held_out(keys), TRAIN)
    for split in reversed(missing):
        stays = is_open & np.isin(unit, unit[held_out_before == split])
        splits[stays], is_open = split, is_open & ~stays
    if missing and len(new := np.flatnonzero(is_open)):
        splits[new] = hold_out(new, unit[new], missing)
    is_near = overlap(keys.spans, keys.spans[splits > TRAIN]) | np.isin(copies, copies[splits > TRAIN])
    warn("Not trained on: {} records that overlap or repeat held-out ones", (splits == TRAIN) & is_near)
    splits[(splits == TRAIN) & is_near] = LEFT_OUT
    _check_none_is_empty(splits, is_after_a_run=bool(was_trained_on.any()))
    return splits


def _check_none_is_empty(splits: np.ndarray, *, is_after_a_run: bool) -> None:
    for number, name in enumerate(SPLITS):
        if number not in splits and is_after_a_run and number != TRAIN:
            cause = f"No {name} examples are left, since an earlier run was trained on these records or their groups."
            same = "the same task.group and held-out files, and for records task.as_text=false"
            other = "If that run's groups only share their names with these, rename the groups in this data."
            raise InputError(
                f"{cause} Name new records as task.{name}_path, or train that run again with {same}. {other}"
            )
        if number not in splits:
            needs = "three distinct records in a class, and from three groups or speakers if it has those"
            raise InputError(f"The data leaves no {name} examples. It needs at least {needs}.")
