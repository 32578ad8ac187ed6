"""Reading files as people save them, and writing files that a kill cannot leave half done."""

import codecs
import os
from pathlib import Path

from zoo.errors import InputError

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
    for encoding in ("utf-16",) if is_utf16 else ("utf-8-sig", "cp1252"):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file. Save it as UTF-8.")


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with partial.open("wb") as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
