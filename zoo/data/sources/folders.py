"""Read files that lie in a folder per class. The folders also give each file's split and group."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

from zoo.data.sources.files import File, warn_of
from zoo.data.sources.names import speaker_in, split_word_in
from zoo.data.sources.rows import Media, Origin, Row
from zoo.utils.errors import InputError
from zoo.utils.io import read_text

SPLIT_LISTS = {"validation_list.txt": "validation", "testing_list.txt": "test"}  # as in Speech Commands


def read(root: Path, files: Sequence[File], lists: Sequence[File], encoding: str | None) -> list[Row]:
    """Return a row for each file in CLASS, SPLIT/CLASS or CLASS/SPLIT. A further folder is a group."""
    folders = {file.name.rpartition("/")[0] for file in files}
    places = _places(root, [tuple(folder.split("/")) for folder in sorted(folders)])
    listed = _listed_splits(files, lists)
    rows, strays = [], []
    for file in files:
        split, label, group = places[file.name.rpartition("/")[0]]
        if label is None:
            strays.append(file.location)
        else:
            cells = {"file": Media(file.name, file.path, encoding), "label": label}
            split, group = listed.get(file.name, split), group or speaker_in(file.name)
            twin = f"{root}/{file.name.rpartition('.')[0]}"
            rows.append(Row(cells, Origin(file.location, target="label"), "", split, group, twin))
    warn_of("files that are in no class folder", strays)
    return rows


def listed_names(lists: Sequence[File]) -> dict[File, set[str]]:
    return {file: {_key(line) for line in read_text(file.path).split("\n") if line.strip()} for file in lists}


def _places(root: Path, folders: list[tuple[str, ...]]) -> dict[str, tuple[str | None, str | None, str | None]]:
    """Return the split, the class and the group of each folder."""
    on_top, inside = _has_splits_on_top(folders), {path[1] for path in folders if len(path) > 1}
    inner_splits = {split_word_in(name)[0] for name in inside}
    all_are_splits = None not in inner_splits and len(inner_splits) > 1  # such as train_docs and test_docs
    places = {}
    for path in folders:
        split, rest = None, list(path)
        if on_top:
            split = split_word_in(rest.pop(0))[0]
            if len(rest) > 1 and rest[0] == path[0]:  # as an archive unpacks
                rest.pop(0)
            if split is None and rest and rest != [path[0]]:
                raise InputError(f"{root / path[0]} is not a train, validation or test folder. Move it away.")
            rest = rest if split else []
        elif len(rest) > 1 and (all_are_splits or _is_split(rest[1])):
            split = split_word_in(rest.pop(1))[0]
        places["/".join(path)] = split, rest[0] if rest else None, rest[1] if len(rest) > 1 else None
    groups = sorted(filter(None, {group for _, _, group in places.values()}))
    if len(groups) == 2:
        warnings.warn(f"Two groups cannot fill three splits, so {groups[0]} and {groups[1]} are mixed.", stacklevel=1)
    if len(groups) <= 2:  # a lone subfolder, such as CLASS/images, is not a group
        return {folder: (split, label, None) for folder, (split, label, _) in places.items()}
    return places


def _has_splits_on_top(folders: list[tuple[str, ...]]) -> bool:
    """Test whether the top folders are splits. A class may be called "train" too, but a split has class folders."""
    if all(_is_split(path[0]) for path in folders):
        return True
    named = [path for path in folders if len(path) > 1 and split_word_in(path[0])[0]]
    is_unpacked_twice = any(len(path) > 2 and path[0] == path[1] for path in named)
    return is_unpacked_twice or any(not _is_split(path[1]) for path in named)


def _is_split(name: str) -> bool:
    split, rest = split_word_in(name)
    return split is not None and not rest


def _listed_splits(files: Sequence[File], lists: Sequence[File]) -> dict[str, str]:
    keys = {file.name: _key(file.name) for file in files if lists}
    splits: dict[str, str] = {}
    for file, lines in listed_names(lists).items():
        absent = sorted(lines - set(keys.values()))
        if len(absent) == len(lines):
            raise InputError(f"{file.path} names none of the files. A line must be like {files[0].name}.")
        warn_of(f"lines of {file.path} that name no file", absent)
        splits |= dict.fromkeys(lines, SPLIT_LISTS[file.name.lower()])
    return {name: splits[key] for name, key in keys.items() if key in splits}


def _key(line: str) -> str:
    """Normalise a listed file's path, so that it matches on another system or after its format was converted."""
    path = unicodedata.normalize("NFC", line).strip().strip('"').replace("\\", "/").removeprefix("./")
    return re.sub(r"\.\w+$", "", path).casefold()
