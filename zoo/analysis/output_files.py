"""Write the file that `out=` names. An existing file is replaced only if it is an earlier output, unchanged."""

import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from zoo.settings.plugins import PathLike
from zoo.utils.errors import InputError
from zoo.utils.formatting import not_a_formula
from zoo.utils.io import cache_folder, reading, user_path, writing_atomically

MOST_REMEMBERED = 10_000


@contextmanager
def writing_output(out: Path, suffix: str, inputs: Sequence[PathLike]) -> Iterator[BinaryIO]:
    if out.suffix.lower() != suffix or out.is_dir():
        raise InputError(f"out= must name a {suffix} file, not {out}.")
    if out.exists() and any(user_path(file).exists() and out.samefile(user_path(file)) for file in inputs):
        raise InputError(f"{out} is an input, and would be overwritten. Choose another out=.")
    _check_is_ours(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing_atomically(out) as stream:
        yield stream
        _check_is_ours(out)  # again, since the work may have taken long
        stream.flush()
        _remember(Path(stream.name))


def write_csv(rows: Iterable[Sequence[Any]], out: Path, inputs: Sequence[PathLike], digits: int = 8) -> int:
    """Write CSV with a byte-order mark, by which spreadsheets know UTF-8. Return the number of records."""
    with writing_output(out, ".csv", inputs) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="", write_through=True)
        writer, count = csv.writer(text), -1
        for row in rows:
            writer.writerow(f"{cell:.{digits}g}" if isinstance(cell, float) else not_a_formula(cell) for cell in row)
            count += 1
        text.detach()
    return count


def _check_is_ours(out: Path) -> None:
    if out.exists() and out.stat().st_size and not _mark_of(out).exists():
        cause = f"{out} holds other data, or was changed since it was written, and would be overwritten."
        raise InputError(f"{cause} Delete it, or choose another out=.")


def _remember(output: Path) -> None:
    with suppress(OSError):  # without a cache, no output is ever replaced
        mark = _mark_of(output)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        if len(marks := list(mark.parent.iterdir())) > MOST_REMEMBERED:
            min(marks, key=lambda mark: mark.stat().st_mtime_ns).unlink()


def _mark_of(output: Path) -> Path:
    """Return the empty file in the cache whose presence says that we wrote this content."""
    with reading(output) as stream:
        return cache_folder("outputs") / hashlib.file_digest(stream, "sha256").hexdigest()[:32]
