"""Where labelled files come from: Parquet, a folder per class, or the Hub."""

import hashlib
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.files import read_bytes, read_text

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_LISTS = {"validation_list.txt": "validation", "testing_list.txt": "test"}  # as in Speech Commands
NOT_CLASSES = ("__MACOSX", "_background_noise_", "_silence_")
CLUTTER = (".db", ".ini", ".txt", ".md", ".csv", ".json", "")  # skipped without a word


@dataclass(frozen=True)
class Item:
    name: str  # for messages
    content: bytes | Path
    label: str
    split: str  # "train" unless the source says otherwise
    speaker: str

    def read(self) -> bytes:
        return read_bytes(self.content) if isinstance(self.content, Path) else self.content


def download(repository: str, pattern: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=pattern))
    except Exception as error:  # the Hub's client lets its transport's own errors through
        raise InputError(
            f"Could not get {repository} from the Hugging Face Hub ({type(error).__name__}). "
            "To use a local copy, add task.path=DIR, with Parquet files or a folder per class."
        ) from error


class Source:
    """The files under `root`: its Parquet files if it has any, and otherwise those with these endings."""

    def __init__(self, root: Path, endings: Sequence[str]) -> None:
        if not root.exists():
            raise InputError(f"task.path: {root} does not exist. Name a folder of Parquet files or of classes.")
        self.root = root if root.is_dir() else root.parent
        found = sorted(_walk(root), key=self._relative) if root.is_dir() else [root]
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
        digest.update(repr(sorted(self._listed().items())).encode())
        return digest.hexdigest()[:16]

    def items(self) -> tuple[list[Item], list[str]]:
        """All items, and the class names in the source's own order."""
        if not self.tables:
            items = self._folder_items()
            return items, sorted({item.label for item in items})
        items = []
        declared: dict[str, None] = {}
        for file in self.tables:
            rows, names = _read_table(file, _split_in(self._relative(file)))
            items += rows
            declared |= dict.fromkeys(names)
        present = {item.label for item in items} - set(NOT_CLASSES)
        undeclared = sorted(present - set(declared), key=lambda name: (int(name) if name.isdecimal() else -1, name))
        return [item for item in items if item.label in present], [n for n in declared if n in present] + undeclared

    def _folder_items(self) -> list[Item]:
        if self.unread:
            warnings.warn(f"Skipped {len(self.unread)} files of other types, such as {self.unread[0]}.", stacklevel=1)
        paths = {file: self._relative(file).split("/") for file in self.media}
        has_split_folders = all(len(parts) > 2 for parts in paths.values()) and any(
            parts[0].lower() in SPLIT_NAMES for parts in paths.values()
        )
        listed = self._listed()
        items = []
        for file, parts in paths.items():
            if has_split_folders and parts[0].lower() not in SPLIT_NAMES:
                raise InputError(f"{self.root / parts[0]} is not a train, validation or test folder. Move it away.")
            split = SPLIT_NAMES[parts[0].lower()] if has_split_folders else listed.get(_key("/".join(parts)), "train")
            items.append(Item(str(file), file, parts[has_split_folders], split, _speaker(file.name)))
        for file in self.lists:
            if not any(item.split == SPLIT_LISTS[file.name.lower()] for item in items):
                raise InputError(
                    f"{file} names none of the files. Each line must be like {self._relative(self.media[0])}."
                )
        return items

    def _listed(self) -> dict[str, str]:
        lines = ((line, SPLIT_LISTS[file.name.lower()]) for file in self.lists for line in read_text(file).split("\n"))
        return {_key(line): split for line, split in lines if line.strip()}

    def _relative(self, file: Path) -> str:
        return unicodedata.normalize("NFC", file.relative_to(self.root).as_posix())


def _walk(root: Path) -> Iterator[Path]:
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


def _split_in(relative_path: str) -> str:
    words = re.findall("[a-z]+", relative_path.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "train")


def _speaker(file_name: str) -> str:
    """Speech Commands names its clips `<speaker>_nohash_<n>`. Any other file is its own speaker."""
    return Path(file_name).stem.partition("_nohash_")[0]


def _read_table(file: Path, split: str) -> tuple[list[Item], list[str]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file ({error}). Replace or remove it.") from error
    media = [field.name for field in table.schema if "binary" in str(field.type)]
    label = next((name for name in table.column_names if name.lower() in ("label", "labels")), None)
    if not media or label is None:
        raise InputError(
            f"{file} needs a 'label' column and one with the bytes of files; it has {', '.join(table.column_names)}."
        )
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features.get(label, {}).get("names") or []
    speakers = table["speaker_id"].to_pylist() if "speaker_id" in table.column_names else [None] * len(table)
    rows = zip(table[media[0]].to_pylist(), table[label].to_pylist(), speakers, strict=True)
    return [_row_item(file, number, *row, names, split) for number, row in enumerate(rows)], names


def _row_item(file: Path, number: int, cell: Any, label: Any, speaker: Any, names: list[str], split: str) -> Item:
    name = f"Row {number} of {file}"
    content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is None and not path:
        raise InputError(f"{name} holds no file. Fill or remove that row.")
    is_number = isinstance(label, int)
    if label is None or (is_number and (label < 0 or (names and label >= len(names)))):
        raise InputError(f"{name} has no valid label ({label}). Label or remove that row.")
    if speaker is None:
        speaker = _speaker(path) if path else f"{file.name}:{number}"
    content = file.parent / str(path) if content is None else content
    return Item(name, content, names[label] if is_number and names else str(label), split, str(speaker))
