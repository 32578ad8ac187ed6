"""Read the split that a record's own cells state."""

from functools import lru_cache

import numpy as np

from zoo.data.codecs.cells import to_label
from zoo.data.sources.names import split_word_in
from zoo.data.sources.rows import Row
from zoo.data.splits import SPLITS, TEST, TRAIN, VALIDATION
from zoo.utils.errors import InputError

EVAL = 3  # a split named "eval" is the test split, or the validation split if there is a test split already
NUMBERS = {None: TRAIN, "eval": EVAL} | {name: number for number, name in enumerate(SPLITS)}
FLAGS = dict.fromkeys(("1", "true", "yes", "y", "t", "x"), True) | dict.fromkeys(("0", "false", "no", "n", "f"), False)


def stated_split(row: Row, columns: tuple[str, ...]) -> int:
    """Return the number of a record's split. Its cells decide, unless its file's name holds it out."""
    try:
        stated = {_split_in(column, to_label(row[column])) for column in columns} - {None} if columns else set()
    except ValueError as error:
        raise InputError(f"{row.where}: {error}") from None
    if len(stated) > 1:
        raise InputError(f"{row.where}: {' and '.join(columns)} state different splits.")
    own = stated.pop() if stated else None
    return NUMBERS[row.split if row.split in SPLITS[1:] else own or row.split]


def without_eval(stated: np.ndarray) -> np.ndarray:
    """Replace `EVAL` by `TEST`, or by `VALIDATION` if there is a test split already."""
    return np.where(stated == EVAL, VALIDATION if (stated == TEST).any() else TEST, stated).astype(np.int8)


@lru_cache(maxsize=1024)
def _split_in(column: str, word: str | None) -> str | None:
    marked, others = split_word_in(column)
    is_flag = marked is not None and others in ("", "is")  # such as is_test
    split, rest = split_word_in(word or "")
    if split and not rest:
        return split
    if is_flag and (word is None or word.lower() in FLAGS):
        return marked if word and FLAGS[word.lower()] else "test" if marked == "train" else None
    if word is None:
        return None
    allowed = "1 or 0, true or false, or yes or no" if is_flag else "train, validation or test"
    raise ValueError(f"{column} is {word!r}, and must be {allowed}. To do without it, add task.ignore=[{column}].")
