"""Labelled files: in Parquet tables, or in a folder per class."""

import hashlib
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from zoo.data import parquet
from zoo.data.files import NOT_CLASSES, File, list_files, split_in
from zoo.data.items import Item, speaker_of
from zoo.data.store import fingerprint_once
from zoo.utils.errors import InputError
from zoo.utils.io import read_text, reading

SPLIT_LISTS = {"validation_list.txt": "validation", "testing_list.txt": "test"}  # as in Speech Commands
CLUTTER = (".db", ".ini", ".txt", ".md", ".csv", ".json", "")  # skipped without a word


class Source:
    """The files under `root`: its Parquet files if it has any, and otherwise those with these endings."""

    def __init__(self, root: Path, endings: Sequence[str]) -> None:
        if not root.exists():
            raise InputError(f"task.path: {root} does not exist. Name a folder of Parquet files or of classes.")
        self.root, files = root, list_files(root)
        self.tables = [file for file in files if file.suffix == ".parquet"]
        in_folders = [file for file in files if "/" in file.name]
        self.media = [] if self.tables else [file for file in in_folders if file.suffix in endings]
        self.lists = [file for file in files if file.name.lower() in SPLIT_LISTS]
        self.unread = [file.location for file in in_folders if file.suffix not in (*endings, *CLUTTER)]
        if not self.tables and not self.media:
            raise InputError(
                f"task.path: {root} has no Parquet files, and no folder per class with {', '.join(endings)} files."
            )

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_once(self.tables + self.media + self.lists, "labelled files", self._hash_content)

    def classes(self) -> list[str]:
        """The class names, in the source's own order."""
        if not self.tables:
            return sorted({item.label for item in self._folder_items})
        declared = dict.fromkeys(name for file in self.tables for name in parquet.declared_classes(file.path))
        present = {label for file in self.tables for label in parquet.read_labels(file.path)} - set(NOT_CLASSES)
        undeclared = sorted(present - set(declared), key=lambda name: (int(name) if name.isdecimal() else -1, name))
        return [name for name in declared if name in present] + undeclared

    def items(self) -> Iterator[Item]:
        for file in self.tables:
            yield from parquet.read_items(file.path, split_in(file.name) or "train")
        if not self.tables:
            yield from self._folder_items

    def _hash_content(self) -> str:
        digest = hashlib.sha256()
        for file in self.tables + self.media:
            with reading(file.path) as stream:
                digest.update(file.name.encode(errors="replace") + hashlib.file_digest(stream, "sha256").digest())
        digest.update(repr([(file.name.lower(), sorted(lines)) for file, lines in self._listed().items()]).encode())
        return digest.hexdigest()[:16]

    @cached_property
    def _folder_items(self) -> list[Item]:
        _warn_of("files of other types", self.unread)
        paths = {file: file.name.split("/") for file in self.media}
        # A class may be called "train", so a split is a folder of that name with folders inside.
        if any(len(parts) > 2 and split_in(parts[0]) for parts in paths.values()):
            return self._items_in_split_folders(paths)
        keys = {file: _key(file.name) for file in paths} if self.lists else {}
        splits: dict[str | None, str] = {}
        for file, lines in self._listed().items():
            absent = sorted(lines - set(keys.values()))
            if len(absent) == len(lines):
                raise InputError(f"{file.path} names none of the files. A line must be like {self.media[0].name}.")
            _warn_of(f"lines of {file.path} that name no file", absent)
            splits |= dict.fromkeys(lines, SPLIT_LISTS[file.name.lower()])
        return [_file_item(file, parts[0], splits.get(keys.get(file), "train")) for file, parts in paths.items()]

    def _items_in_split_folders(self, paths: dict[File, list[str]]) -> list[Item]:
        _warn_of("files that are in no class folder", [file.path for file, parts in paths.items() if len(parts) == 2])
        items = []
        for file, (folder, *inside) in paths.items():
            if (split := split_in(folder)) is None:
                raise InputError(f"{self.root / folder} is not a train, validation or test folder. Move it away.")
            if len(inside) > 1:
                items.append(_file_item(file, inside[0], split))
        return items

    def _listed(self) -> dict[File, set[str]]:
        return {file: {_key(line) for line in read_text(file.path).split("\n") if line.strip()} for file in self.lists}


def _key(line: str) -> str:
    """A listed file, without what differs between systems or after converting its format."""
    path = unicodedata.normalize("NFC", line).strip().strip('"').replace("\\", "/").removeprefix("./")
    return re.sub(r"\.\w+$", "", path).casefold()


def _file_item(file: File, label: str, split: str) -> Item:
    return Item(file.location, file.location, label, split, speaker_of(file.location))


def _warn_of(what: str, skipped: Sequence[object]) -> None:
    if skipped:
        warnings.warn(f"Skipped {what}: {len(skipped):,}, such as {skipped[0]}.", stacklevel=1)
