"""Read users' files, and write files so that a killed process cannot leave them half done."""

import bz2
import gzip
import io
import lzma
import os
import secrets
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from zoo.utils.errors import EncodingError, InputError

PARTIAL = ".partial"
CHUNK_BYTES, MAX_LINE = 2**20, 2**24
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
REPLACE_WAITS = (0.01, 0.1, 0.5, 2.0)  # seconds


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as "~draft")


def ending(name: str) -> str:
    """Return a file's suffix in lower case, ignoring compression: `.csv` for `data.CSV.gz`."""
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122 (a Path for each of a million files is slow)
    return ending(stem) if suffix in DECOMPRESSORS else suffix


def cache_folder(name: str) -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mixer-zoo" / name


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_bytes(path: Path) -> bytes:
    with reading(path) as stream:
        return stream.read()


def read_text(path: Path, encoding: str | None = None) -> str:
    return "".join(read_text_chunks(path, encoding))


def read_text_chunks(path: Path, encoding: str | None = None) -> Generator[str, None, None]:
    """Yield a file's text, with `\\n` for line ends. A byte-order mark wins over `encoding`, which is UTF-8 if None."""
    import webencodings  # imported late, so that using a layer needs only torch

    newlines, line, encoding = io.IncrementalNewlineDecoder(None, translate=True), 1, encoding or "UTF-8"
    with reading(path) as file, DECOMPRESSORS.get(path.suffix.lower(), nullcontext)(file) as stream:
        try:
            for chunk in webencodings.iter_decode(iter(partial(stream.read, CHUNK_BYTES), b""), encoding, "strict")[0]:
                if "\0" in chunk:
                    raise InputError(f"{path} is not a text file. Save it as UTF-8.")
                line += chunk.count("\n")
                yield newlines.decode(chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise EncodingError(f"{path} is not {encoding} at line {line:,}. Save it as UTF-8.") from None
        except (EOFError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is a damaged archive ({error}).") from None
    yield newlines.decode("", final=True)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's lines, each with its line end."""
    rest, count = "", 0
    for chunk in read_text_chunks(path, encoding):
        *lines, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in lines)
        count += len(lines)
        if len(rest) > MAX_LINE:
            raise InputError(f"{path}, line {count + 1:,} has over {MAX_LINE:,} characters. Split its record.")
    if rest:
        yield f"{rest}\n"


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """Give a stream whose bytes replace the file at the end. Each writer has a temporary file of its own."""
    unfinished = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with unfinished.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        _replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with writing_atomically(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def _replace(source: Path, target: Path) -> None:
    for seconds in REPLACE_WAITS:
        try:
            source.replace(target)
            return
        except PermissionError:  # Windows refuses while a reader holds the target
            time.sleep(seconds)
    source.replace(target)
