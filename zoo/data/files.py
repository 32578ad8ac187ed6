"""Finding the files of a data set, on disk or on the Hub."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, NoReturn

from zoo.utils.errors import InputError
from zoo.utils.io import ending

NOT_CLASSES = ("__MACOSX", "_background_noise_", "_silence_")
NOTES = re.compile(  # files that come with data, and hold none
    r"(.*/)?((readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?|(dataset_\w+|state)\.json|sample_?submission.*)",
    re.IGNORECASE,
)
SHARD = re.compile(r"(.*)-\d+-of-(\d+)")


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


def list_files(root: Path) -> list[File]:
    """The file `root`, or the files under it, by name. Hidden ones are left out."""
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


def parse_dataset(dataset: str) -> tuple[str, list[str]]:
    """The repository that `task.dataset` names, and the folders inside it."""
    parts = dataset.strip("/").split("/")
    if len(parts) < 2:
        raise InputError(f"task.dataset must be OWNER/NAME or OWNER/NAME/FOLDER, not {dataset!r}.")
    return "/".join(parts[:2]), parts[2:]


def download(repository: str, patterns: list[str], revision: str | None, instead: str) -> Path:
    """The folder with a data set's files from the Hub. `instead` says what `task.path` would be for a local copy."""
    from huggingface_hub import snapshot_download

    fix = f"To use a local copy, add task.path={instead}."
    try:
        root = Path(snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub's client lets its transport's own errors through
        cause = type(error).__name__
        raise InputError(f"Could not get {repository} from the Hugging Face Hub ({cause}). {fix}") from error
    # Offline, the client returns whatever its cache holds.
    shards = Counter(match.groups() for file in list_files(root) if (match := SHARD.match(file.name)))
    for (name, total), count in shards.items():
        if count < int(total) and any(fnmatch(f"{name}-0.parquet", pattern) for pattern in patterns):
            raise InputError(f"Only {count} of {int(total)} files of {repository}/{name} were downloaded. {fix}")
    return root
