"""Find the files of a data set on disk."""

import hashlib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from zoo.utils.errors import InputError
from zoo.utils.io import ending, reading

IMAGE_ENDINGS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
AUDIO_ENDINGS = (".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
KINDS = {**dict.fromkeys(IMAGE_ENDINGS, "image"), **dict.fromkeys(AUDIO_ENDINGS, "audio"), ".txt": "text"}
NOT_CLASSES = ("__MACOSX", "_background_noise_", "_silence_")
NOTES = re.compile(  # files that come with data, and hold none
    r"(.*/)?((readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|(dataset_\w+|state)\.json|_SUCCESS|sample_?submission.*)",
    re.IGNORECASE,
)


class File(NamedTuple):
    name: str  # relative to the data set's folder, with "/" and composed accents
    location: str
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no copy or archive sets it back

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def suffix(self) -> str:
        return ending(self.name)


def media_kind(name: str) -> str | None:
    return KINDS.get(ending(name))


def list_files(root: Path) -> list[File]:
    """Return the file `root`, or the files under it, by name. Hidden ones are left out."""
    if not root.is_dir():
        return [_file(root.name, str(root))]
    files, visited = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_refuse):
        if (real := Path(folder).resolve()) in visited:  # a link may lead back
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in NOT_CLASSES)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        files += [_file(prefix + name, f"{folder}{os.sep}{name}") for name in names if not name.startswith((".", "~$"))]
    return sorted(files)


def check_unchanged(files: Iterable[File]) -> None:
    for file in files:
        if _file(file.name, file.location) != file:
            raise InputError(f"{file.location} changed while it was read. Run the command again.")


def content_digest(file: File) -> bytes:
    with reading(file.path) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def warn_of(what: str, skipped: Sequence[object]) -> None:
    if skipped:
        warnings.warn(f"Skipped {what}: {len(skipped):,}, such as {skipped[0]}.", stacklevel=1)


def _file(name: str, location: str) -> File:
    try:
        status = os.stat(location)  # noqa: PTH116
    except OSError as error:
        _refuse(error)
    return File(unicodedata.normalize("NFC", name), location, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _refuse(error: OSError) -> NoReturn:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
