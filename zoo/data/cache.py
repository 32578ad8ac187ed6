"""Cache decoded data in memory-mapped Arrow files, so that a run can train on data larger than memory."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from rich.progress import SpinnerColumn, TextColumn

from zoo.data.sources.files import File, check_unchanged, content_digest
from zoo.utils.errors import InputError
from zoo.utils.formatting import transient_progress
from zoo.utils.io import cache_folder, write_atomically, writing_atomically

StoredRow = dict[str, Any]  # "values" holds the bytes of an array. Other columns are small

BATCH_BYTES, BATCH_ROWS = 2**24, 2**14
SETTLED_SECONDS = 2  # a file that was changed this recently could change again under the same timestamp
DEFAULT_GIGABYTES, BLOCK_BYTES = 20, 4096


class Store:
    """A Store caches rows that are computed from some files. Its key must name everything that the rows depend on."""

    def __init__(self, files: Sequence[File], key: object, rows: Callable[[], Iterable[StoredRow]]) -> None:
        with _entry(key, ".arrow") as path:
            try:
                self._table = _open(path)
            except (FileNotFoundError, ValueError):  # a damaged file raises ValueError
                _write(path, rows(), files)
                self._table = _open(path)
        self._values = self._table.column("values")

    def __len__(self) -> int:
        return len(self._values)

    def array(self, row: int, dtype: Any) -> np.ndarray:
        """Return a read-only view of a row's values."""
        return np.frombuffer(self._values[row].as_buffer(), dtype)

    def numbers(self, name: str) -> np.ndarray:
        return self._table.column(name).to_numpy()

    def cell(self, name: str, row: int) -> Any:
        return self._table.column(name)[row].as_py()

    def distinct(self, name: str) -> tuple[list[Any], np.ndarray]:
        """Return the distinct values of a column, and the index of each row's value among them."""
        encoded = self._table.column(name).combine_chunks().dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def remembered(files: Sequence[File], key: object, compute: Callable[[], Any]) -> Any:
    """Compute a JSON value from some files, and cache it until their sizes or timestamps change."""
    if any(time.time() - file.changed_ns / 1e9 < SETTLED_SECONDS for file in files):
        return compute()
    with _entry((key, files), ".json") as path:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_bytes())
        result = compute()
        check_unchanged(files)
        write_atomically(path, json.dumps(result))
        return result


def digests_of(files: Sequence[File]) -> list[bytes]:
    """Return the hash of each file's content."""
    return list(map(bytes.fromhex, remembered(files, "digests", lambda: [content_digest(f).hex() for f in files])))


@contextmanager
def _entry(key: object, suffix: str) -> Iterator[Path]:
    """Yield the path of a key's cache file under a lock, so that processes which start together share the work."""
    folder = cache_folder("data")
    path = folder / (hashlib.sha256(ascii((_revision(), key)).encode()).hexdigest()[:24] + suffix)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds copies of the user's data
        with filelock.FileLock(path.with_suffix(".lock")):
            is_new = not path.exists()
            yield path
            with suppress(FileNotFoundError):  # another process may have dropped it
                os.utime(path)
        if is_new:
            _drop_least_recently_used(folder, keep=path.stem)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set XDG_CACHE_HOME to another place.") from error


def _drop_least_recently_used(folder: Path, keep: str) -> None:
    try:
        room = 1e9 * float(os.environ.get("ZOO_CACHE_GB") or DEFAULT_GIGABYTES)
    except ValueError:
        raise InputError(f"ZOO_CACHE_GB must be a number of gigabytes, not {os.environ['ZOO_CACHE_GB']!r}.") from None
    statuses = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            statuses[path] = path.stat()
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        room -= max(statuses[path].st_size, BLOCK_BYTES)
        if room < 0 and path.stem != keep:
            with suppress(OSError):  # a process that has it open keeps reading it; Windows refuses then
                path.unlink()


@cache
def _revision() -> str:
    """Hash the source of `zoo/data`, so that an edit invalidates the cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _open(path: Path) -> Any:
    import pyarrow

    return pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()


def _write(path: Path, rows: Iterable[StoredRow], files: Sequence[File]) -> None:
    import pyarrow

    columns = SpinnerColumn(), TextColumn("Reading the data, once: {task.completed:,.0f} rows")
    with transient_progress(*columns) as progress:
        batches = map(pyarrow.RecordBatch.from_pylist, _grouped(progress.track(rows)))
        if (first := next(batches, None)) is None:
            raise InputError("The data has no records, or none of the classes that were asked for.")
        with writing_atomically(path) as stream, pyarrow.ipc.new_file(stream, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
            check_unchanged(files)  # a file that changed meanwhile would be cached under the wrong key


def _grouped(rows: Iterable[StoredRow]) -> Iterator[list[StoredRow]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(row["values"])
        if size >= BATCH_BYTES or len(group) == BATCH_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group
