"""Read NumPy arrays with a row per record. Each array of an `.npz` is a column, and `X.npy` goes with `y.npy`."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.sources.files import warn_of
from zoo.data.sources.names import split_word_in, without_split_word
from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.utils.errors import InputError
from zoo.utils.system import check_fits

INPUT_WORD = re.compile(r"(?<![a-z])(x|data|inputs|features|series|signals)(?![a-z])", re.IGNORECASE)
TARGET_WORDS = ("y", "labels", "targets", "label", "target")


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    tables: dict[str | None, dict[str, np.ndarray]] = defaultdict(dict)
    if path.suffix.lower() == ".npy":
        tables[None] = _load(path, "x") | (_load(partner, "y") if (partner := targets_beside(path)) else {})
    else:
        for name, array in _load(path, "x").items():
            split = split_word_in(name)[0]
            tables[split][(without_split_word(name) or "data") if split else name] = array
    for split, arrays in tables.items():
        count = len(max(arrays.values(), key=lambda array: array.size))
        columns = {name: array for name, array in arrays.items() if len(array) == count}
        others = sorted(arrays.keys() - columns.keys())
        warn_of(f"arrays of {path} without {count:,} rows", others)
        for name in others:
            if name.lower() in TARGET_WORDS:
                raise InputError(f"{path} has {count:,} inputs, and {len(arrays[name]):,} rows of {name}.")
        origin = Origin(str(path), ".", target=next((name for name in columns if name.lower() in TARGET_WORDS), None))
        for row in range(count):
            cells = {name: _cell(array[row]) for name, array in columns.items()}
            yield Row(cells, origin, f"row {row}" + (f" of {split}" if split else ""), split=split)


def targets_beside(path: Path) -> Path | None:
    """Return the file whose name has `y` or `labels` where this one's has `X` or `data`."""
    names = [INPUT_WORD.sub(spelling, path.stem, 1) for word in TARGET_WORDS for spelling in (word, word.upper())]
    partners = (path.with_stem(name) for name in names if name != path.stem)
    return next((partner for partner in partners if partner.is_file()), None)


def _load(path: Path, name: str) -> dict[str, np.ndarray]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            size = sum(member.file_size for member in loaded.zip.infolist())
            check_fits(f"The arrays of {path}", size, "Save them as X.npy and y.npy, which are not read whole.")
        arrays = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except InputError:
        raise
    except (EOFError, MemoryError, OSError, ValueError, zipfile.BadZipFile) as error:
        fix = "Python objects are never unpickled: pad series of several lengths with NaN."
        raise InputError(f"{path} is not a readable NumPy file ({str(error).partition('.')[0]}). {fix}") from None
    for key, array in arrays.items():
        if array.dtype.kind in "cV":
            fix = "Save an array of real numbers, with a channel for each part or a step for each field."
            raise InputError(f"{path}: {key} holds {'complex numbers' if array.dtype.kind == 'c' else 'fields'}. {fix}")
    return {key: array for key, array in arrays.items() if array.ndim}


def _cell(value: np.ndarray) -> object:
    if value.dtype.kind == "S":
        value = np.char.decode(value, errors="replace")
    return value.item() if value.size == 1 else value
