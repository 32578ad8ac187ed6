"""Turn records in memory into the rows that a file's reader would give."""

import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from zoo.data.sources.formats.jsonl import flat_cells
from zoo.data.sources.rows import Media, Origin, Row
from zoo.utils.errors import InputError
from zoo.utils.io import user_path

NAME = "the data"  # stands for a file's name in ids and messages
BARE = "sequence"  # the column of records that come without names

Data = Any  # a file's name or Path, or records in a list, a tuple, a DataFrame, a pandas Series, an array or a tensor


def is_file(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def rows_in_memory(data: Data, media: str | None) -> tuple[list[Row], bool]:
    """Return a row for each record, and whether the records name their columns. If not, the input is in `BARE`.

    With `media`, "image" or "audio", paths and bytes stand for files of that kind.
    """
    records = _records(data)
    if not records:
        raise InputError(f"This {type(data).__name__} has no records.")
    has_columns, origin = isinstance(records[0], Mapping), Origin(NAME)
    rows = [Row({}, origin, f"row {number}") for number in range(len(records))]
    for row, record in zip(rows, records, strict=True):
        if isinstance(record, Mapping) != has_columns:
            raise InputError(f"{row.where}: either every record is a dict of columns, or none is.")
        cells = flat_cells(record, row.where) if has_columns else {BARE: record}
        row.cells = {str(name): _cell(value, media) for name, value in cells.items()}
    return rows, has_columns


def _records(data: Data) -> list[Any]:
    if _is_a(data, "pandas", "DataFrame"):
        if any(name is not None and name not in data.columns for name in data.index.names):  # such as an id
            data = data.reset_index(allow_duplicates=True)
        if data.columns.has_duplicates:
            raise InputError(f"The DataFrame has several columns named {data.columns[data.columns.duplicated()][0]}.")
        names = data.columns.tolist()
        return [dict(zip(names, cells, strict=True)) for cells in data.to_numpy(dtype=object)]
    is_array = isinstance(data, np.ndarray | Tensor) and data.ndim > 0
    if is_array or isinstance(data, list | tuple) or _is_a(data, "pandas.api.extensions", "ExtensionArray"):
        return list(data)
    if _is_a(data, "pandas", "Series"):
        return data.tolist()
    raise InputError(f"Give a file's name, or records in a list, a DataFrame or an array, not a {type(data).__name__}.")


def _cell(value: Any, media: str | None) -> Any:
    """Return the value in the types that readers give, with None for a missing one."""
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value
    if (isinstance(value, float) and value != value) or _is_a(value, "pandas.api.typing", "NAType"):
        return None
    if media:
        return _as_media(value, media)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    is_words = isinstance(value, np.ndarray) and value.dtype.kind in "OU"  # or lists, as pandas reads them from Parquet
    return list(value) if is_words or isinstance(value, tuple) or _is_a(value, "pandas", "Series") else value


def _as_media(value: Any, kind: str) -> Any:
    import PIL.Image

    if isinstance(value, os.PathLike):
        return Media(Path(value).name, user_path(value))
    if isinstance(value, bytes):
        return Media("", value)
    if kind == "audio":
        return value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1 and value.shape[2:] in ((), (3,)):
        value = PIL.Image.fromarray(value)
    if not isinstance(value, PIL.Image.Image):
        return value
    content = io.BytesIO()  # without loss, so that it is decoded and scaled as a file is
    value.save(content, "TIFF" if value.mode in ("CMYK", "F", "I") else "PNG", exif=value.getexif())
    return Media("", content.getvalue())


def _is_a(value: Any, module: str, name: str) -> bool:
    """Test a type without importing its library: if nothing has imported it, no value has the type."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
