"""The cache of decoded data: memory-mapped Arrow files, so that data larger than memory trains."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn

from zoo.data.files import File, check_unchanged
from zoo.utils.errors import InputError
from zoo.utils.io import cache_folder, write_atomically, writing_atomically

Row = dict[str, Any]  # "values" holds the bytes of an array. Other columns are small

BATCH_BYTES, BATCH_ROWS = 2**24, 2**14
SETTLED_SECONDS = 2  # a file that was changed this recently could change again under the same timestamp


class Store:
    """Rows that are computed once from some files, for a key. The key must name everything that they depend on."""

    def __init__(self, files: Sequence[File], key: object, rows: Callable[[], Iterable[Row]]) -> None:
        import datasets  # it takes a second to load

        with _entry(key, ".arrow") as path:
            if not path.exists():
                _write(path, rows(), files)
        try:
            self.dataset = datasets.Dataset.from_file(str(path))
        except (OSError, ValueError) as error:
            raise InputError(f"The cached data in {path} is damaged. Delete it.") from error
        self._values = self.dataset.data.column("values")

    def __len__(self) -> int:
        return len(self._values)

    def array(self, row: int, dtype: Any) -> np.ndarray:
        """A read-only view of a row's values."""
        return np.frombuffer(self._values[row].as_buffer(), dtype)

    def column(self, name: str, rows: list[int] | None = None) -> list[Any]:
        column = self.dataset.data.column(name)
        return (column if rows is None else column.take(np.array(rows, np.int64))).to_pylist()


def fingerprint_once(files: Sequence[File], options: object, fingerprint: Callable[[], str]) -> str:
    """Remember a hash of the files' content for as long as their sizes and times stay the same."""
    if any(time.time() - file.changed_ns / 1e9 < SETTLED_SECONDS for file in files):
        return fingerprint()
    with _entry((options, files), ".txt") as path:
        if not path.exists():
            content = fingerprint()
            check_unchanged(files)
            write_atomically(path, content)
        return path.read_text()


@contextmanager
def _entry(key: object, suffix: str) -> Iterator[Path]:
    """The file for a key, under a lock, so that processes which start together share the work."""
    folder = cache_folder("data")
    path = folder / (hashlib.sha256(ascii((_revision(), key)).encode()).hexdigest()[:24] + suffix)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            yield path
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set XDG_CACHE_HOME to another place.") from error


@cache
def _revision() -> str:
    """Of the code that reads and decodes."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _write(path: Path, rows: Iterable[Row], files: Sequence[File]) -> None:
    import pyarrow

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("Reading the data, once: {task.completed:,.0f} rows")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        batches = map(pyarrow.RecordBatch.from_pylist, _grouped(progress.track(rows)))
        first = next(batches)
        with writing_atomically(path) as stream, pyarrow.ipc.new_stream(stream, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
            check_unchanged(files)  # or the key would name other content


def _grouped(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(row["values"])
        if size >= BATCH_BYTES or len(group) == BATCH_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group
