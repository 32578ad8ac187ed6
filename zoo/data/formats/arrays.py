"""NumPy arrays with a row per record. Each array of an `.npz` is a column, and `X.npy` goes with `y.npy`."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.files import warn_of
from zoo.data.names import split_word_in
from zoo.data.rows import Row
from zoo.utils.errors import InputError

INPUT_WORD = re.compile(r"(?<![a-z])(x|data|inputs|features|series|signals)(?![a-z])", re.IGNORECASE)
TARGET_WORDS = ("y", "labels", "targets", "label", "target")


def read(path: Path) -> Iterator[Row]:
    tables: dict[str | None, dict[str, np.ndarray]] = defaultdict(dict)
    if path.suffix.lower() == ".npy":
        tables[None] = _load(path, "x") | (_load(partner, "y") if (partner := targets_beside(path)) else {})
    else:
        for name, array in _load(path, "x").items():
            split, rest = split_word_in(name)
            tables[split][(rest or "data") if split else name] = array
    for split, arrays in tables.items():
        count = len(max(arrays.values(), key=lambda array: array.size))
        columns = {name: array for name, array in arrays.items() if len(array) == count}
        others = sorted(arrays.keys() - columns.keys())
        warn_of(f"arrays of {path} without {count:,} rows", others)
        for name in others:
            if name.lower() in TARGET_WORDS:
                raise InputError(f"{path} has {count:,} inputs, and {len(arrays[name]):,} rows of {name}.")
        for row in range(count):
            cells = {name: _cell(array[row]) for name, array in columns.items()}
            yield Row(cells, str(path), f"row {row}" + (f" of {split}" if split else ""), split=split)


def targets_beside(path: Path) -> Path | None:
    """The file whose name has `y` or `labels` where this one's has `X` or `data`."""
    names = [INPUT_WORD.sub(spelling, path.stem, 1) for word in TARGET_WORDS for spelling in (word, word.upper())]
    partners = (path.with_stem(name) for name in names if name != path.stem)
    return next((partner for partner in partners if partner.is_file()), None)


def _load(path: Path, name: str) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
        fix = "Python objects are never unpickled: pad series of several lengths with NaN."
        raise InputError(f"{path} is not a readable NumPy file ({str(error).partition('.')[0]}). {fix}") from None
    return {key: array for key, array in arrays.items() if array.ndim}


def _cell(value: np.ndarray) -> object:
    if value.dtype.kind == "S":
        value = np.char.decode(value, errors="replace")
    return value.item() if value.size == 1 else value
