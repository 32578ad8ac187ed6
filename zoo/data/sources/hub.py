"""Download a data set from the Hugging Face Hub."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from zoo.data.sources.files import list_files
from zoo.data.sources.formats import BY_ENDING
from zoo.data.sources.names import split_word_in
from zoo.utils.errors import InputError

SHARD = re.compile(r"(.*)-\d+-of-(\d+)")
TABLES = [f"{ending}{archive}" for ending in BY_ENDING for archive in ("", ".gz")]


def download(dataset: str, endings: Sequence[str] = TABLES, revision: str | None = None) -> Path:
    """Download the files of `OWNER/NAME` or `OWNER/NAME/FOLDER` that have these endings, and return their folder."""
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError

    owner, *rest = dataset.strip("/").split("/")
    if not rest:
        raise InputError(f"task.dataset must be OWNER/NAME or OWNER/NAME/FOLDER, not {dataset!r}.")
    repository, folder = f"{owner}/{rest[0]}", "".join(f"{part}/" for part in rest[1:])
    patterns = [f"{folder}*{ending}" for ending in endings]
    fix = "To use a local copy, add task.path=DIR."
    listed = None
    with suppress(Exception):  # without a network, the client's cache may still have the files
        listed = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=revision)
    if listed is not None:
        _check_part(listed, repository, folder, endings)
    try:
        root = Path(
            huggingface_hub.snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        )
    except GatedRepoError as error:
        fix = "Accept its terms on its page, and log in with: hf auth login"
        raise InputError(f"{repository} on the Hugging Face Hub is gated. {fix}") from error
    except Exception as error:  # the Hub's client lets its transport's own errors through
        cause = type(error).__name__
        raise InputError(f"Could not get {repository} from the Hugging Face Hub ({cause}). {fix}") from error
    names = [file.name for file in list_files(root)]  # offline, the client returns whatever its cache holds
    _check_part(names, repository, folder, endings)
    for (name, total), count in Counter(match.groups() for match in map(SHARD.match, names) if match).items():
        if count < int(total) and any(fnmatch(f"{name}-0.parquet", pattern) for pattern in patterns):
            raise InputError(f"Only {count} of {int(total)} files of {repository}/{name} were downloaded. {fix}")
    return root / folder


def _check_part(names: Iterable[str], repository: str, folder: str, endings: Sequence[str]) -> None:
    """Refuse a folder that has no data, or that has several data sets in it."""
    names = [name for name in names if name.endswith(tuple(endings))]
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    if not inside:
        parts = f" Its parts are {', '.join(_parts(names))}." if _parts(names) else ""
        raise InputError(f"task.dataset: {repository}/{folder} has no files in a format that is read.{parts}")
    if len(parts_inside := _parts(inside)) > 1:
        fix = f"Name one, as in task.dataset={repository}/{folder}{parts_inside[0]}."
        raise InputError(f"{repository}/{folder} has several parts: {', '.join(parts_inside)}. {fix}")


def _parts(names: Iterable[str]) -> list[str]:
    folders = {name.partition("/")[0] for name in names if "/" in name}
    return sorted(name for name in folders if name[0] != "." and "=" not in name and not split_word_in(name)[0])
