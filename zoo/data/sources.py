"""Where labelled files come from: Parquet, a folder per class, or the Hub."""

import hashlib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from zoo.data.items import Item, speaker_of
from zoo.data.parquet import read_table
from zoo.utils.errors import InputError
from zoo.utils.io import read_bytes, read_text

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_LISTS = {"validation_list.txt": "validation", "testing_list.txt": "test"}  # as in Speech Commands
NOT_CLASSES = ("__MACOSX", "_background_noise_", "_silence_")
CLUTTER = (".db", ".ini", ".txt", ".md", ".csv", ".json", "")  # skipped without a word
LOCAL_CLASSES = "DIR, with Parquet files or a folder per class"


def download(repository: str, pattern: str, revision: str | None, instead: str = LOCAL_CLASSES) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=pattern))
    except Exception as error:  # the Hub's client lets its transport's own errors through
        raise InputError(
            f"Could not get {repository} from the Hugging Face Hub ({type(error).__name__}). "
            f"To use a local copy, add task.path={instead}."
        ) from error


class Source:
    """The files under `root`: its Parquet files if it has any, and otherwise those with these endings."""

    def __init__(self, root: Path, endings: Sequence[str]) -> None:
        if not root.exists():
            raise InputError(f"task.path: {root} does not exist. Name a folder of Parquet files or of classes.")
        self.root = root if root.is_dir() else root.parent
        found = sorted(walk(root), key=self._relative) if root.is_dir() else [root]
        self.tables = [file for file in found if file.suffix.lower() == ".parquet"]
        in_folders = [file for file in found if file.parent != self.root]
        self.media = [] if self.tables else [file for file in in_folders if file.suffix.lower() in endings]
        self.lists = [file for file in found if self._relative(file).lower() in SPLIT_LISTS]
        self.unread = [file for file in in_folders if file.suffix.lower() not in (*endings, *CLUTTER)]
        if not self.tables and not self.media:
            raise InputError(
                f"task.path: {root} has no Parquet files, and no folder per class with {', '.join(endings)} files."
            )

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file in self.tables + self.media:
            digest.update(self._relative(file).encode(errors="replace") + hashlib.sha256(read_bytes(file)).digest())
        digest.update(repr([(file.name.lower(), sorted(lines)) for file, lines in self._listed().items()]).encode())
        return digest.hexdigest()[:16]

    def items(self) -> tuple[list[Item], list[str]]:
        """All items, and the class names in the source's own order."""
        if not self.tables:
            items = self._folder_items()
            return items, sorted({item.label for item in items})
        items = []
        declared: dict[str, None] = {}
        for file in self.tables:
            rows, names = read_table(file, split_in(self._relative(file)) or "train")
            items += rows
            declared |= dict.fromkeys(names)
        present = {item.label for item in items} - set(NOT_CLASSES)
        undeclared = sorted(present - set(declared), key=lambda name: (int(name) if name.isdecimal() else -1, name))
        return [item for item in items if item.label in present], [n for n in declared if n in present] + undeclared

    def _folder_items(self) -> list[Item]:
        _warn_of("files of other types", self.unread)
        paths = {file: self._relative(file).split("/") for file in self.media}
        # A class may be called "train", so a split is a folder of that name with folders inside.
        if any(split_in(parts[0]) and len(parts) > 2 for parts in paths.values()):
            return self._items_in_split_folders(paths)
        keys = {file: _key("/".join(parts)) for file, parts in paths.items()}
        splits: dict[str, str] = {}
        for file, lines in self._listed().items():
            absent = sorted(lines - set(keys.values()))
            if len(absent) == len(lines):
                raise InputError(
                    f"{file} names none of the files. A line must be like {self._relative(self.media[0])}."
                )
            _warn_of(f"lines of {file} that name no file", absent)
            splits |= dict.fromkeys(lines, SPLIT_LISTS[file.name.lower()])
        return [_file_item(file, parts[0], splits.get(keys[file], "train")) for file, parts in paths.items()]

    def _items_in_split_folders(self, paths: dict[Path, list[str]]) -> list[Item]:
        _warn_of("files that are in no class folder", [file for file, parts in paths.items() if len(parts) == 2])
        items = []
        for file, (folder, *inside) in paths.items():
            if (split := split_in(folder)) is None:
                raise InputError(f"{self.root / folder} is not a train, validation or test folder. Move it away.")
            if len(inside) > 1:
                items.append(_file_item(file, inside[0], split))
        return items

    def _listed(self) -> dict[Path, set[str]]:
        return {file: {_key(line) for line in read_text(file).split("\n") if line.strip()} for file in self.lists}

    def _relative(self, file: Path) -> str:
        return unicodedata.normalize("NFC", file.relative_to(self.root).as_posix())


def walk(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        is_new = real not in visited  # a link may lead back
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if is_new and name[0] != "." and name not in NOT_CLASSES)
        yield from (Path(folder, name) for name in files if is_new and name[0] != ".")


def _key(line: str) -> str:
    """A listed file, without what differs between systems or after converting its format."""
    path = unicodedata.normalize("NFC", line).strip().strip('"').replace("\\", "/").removeprefix("./")
    return re.sub(r"\.\w+$", "", path).casefold()


def _file_item(file: Path, label: str, split: str) -> Item:
    return Item(str(file), file, label, split, speaker_of(file.name))


def _warn_of(what: str, skipped: Sequence[object]) -> None:
    if skipped:
        warnings.warn(f"Skipped {what}: {len(skipped):,}, such as {skipped[0]}.", stacklevel=1)


def split_in(relative_path: str) -> str | None:
    words = re.findall("[a-z]+", relative_path.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)
