"""Reading files as people save them, and writing files that a kill cannot leave half done."""

import codecs
import os
import warnings
from pathlib import Path

from zoo.utils.errors import InputError

PARTIAL = ".partial"


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as "~draft")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Line ends become `\\n`."""
    raw = read_bytes(path)
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16") if is_utf16 else _decode(raw, path)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes, path: Path) -> str:
    """Windows-1252 is valid UTF-8 only by accident, so more right characters than wrong ones mean damaged UTF-8."""
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        readable, text = raw.decode("utf-8-sig", "ignore"), raw.decode("utf-8-sig", "replace")
        if len(readable) - len(readable.encode("ascii", "ignore")) <= len(text) - len(readable):
            return raw.decode("cp1252")
        line = 1 + error.object.count(b"\n", 0, error.start)
        warnings.warn(f"{path} has bytes that are not UTF-8, first on line {line}. They read as \ufffd.", stacklevel=1)
        return text


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with partial.open("wb") as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
