"""Read what the names of files and folders state: a split, a speaker, or the value of a column."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from zoo.utils.errors import InputError
from zoo.utils.io import DECOMPRESSORS

WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devel"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # the test split, unless there is one
}
FILLERS = ("set", "data", "split", "of", "part")
SHARD = re.compile(r"[-_.]?(\d+-of-\d+|part-\d+|[0-9a-f]{16,}).*")


def split_word_in(name: str) -> tuple[str | None, str]:
    """Return the split that a word of the name stands for, and its other words. Numbers do not count."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=train|test|val)", " ", name).lower())
    for place in reversed(range(len(words))):
        if split := WORDS.get(re.sub("(set|data)$", "", words[place])):
            others = words[:place] + words[place + 1 :]
            return split, "_".join(word for word in others if word not in FILLERS)
    return None, "_".join(word for word in words if word not in FILLERS)


def without_split_word(name: str) -> str:
    """Return `pos` for `pos_train`, and any name without such a word as it is."""
    words = re.split(r"([\W_]+|(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=train|test|val))", name)  # and what parts them
    for place in reversed(range(0, len(words), 2)):
        if split_word_in(words[place])[0]:
            return "".join(words[: place - 1] + words[place + 1 :] if place else words[2:])
    return name


def own_name(file: str) -> str:
    """Return a file's name without its folders, its ending and the number of its shard."""
    return SHARD.sub("", without_ending(file.rpartition("/")[2]))


def partition_values(file: str) -> dict[str, str | None]:
    """Return the cells that a partitioned table keeps in its folders' names, as in `label=cat/part-0.parquet`."""
    pairs = (folder.split("=", 1) for folder in file.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def speaker_in(file: str) -> str | None:
    """Return the speaker of a clip that is named as in Speech Commands: `SPEAKER_nohash_0.wav`."""
    return file.rpartition("/")[2].partition("_nohash_")[0] if "_nohash_" in file else None


def stated_splits(names: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """Return the split of each of some files, and the files whose names only hint at one that is held out.

    A name states a split if it says nothing else, as `test.csv` does, or if another differs from it only there.
    """
    paths = {
        name: [folder for folder in name.split("/")[:-1] if "=" not in folder] + [own_name(name)] for name in names
    }
    parts = {name: list(map(split_word_in, path)) for name, path in paths.items()}
    rivals = defaultdict(set)
    for split, rest in (part for path in parts.values() for part in path):
        rivals[rest].add(split)
    splits: dict[str, str | None] = {}
    for name, path in parts.items():
        stated = [split for split, rest in path if split and (not rest or len(rivals[rest]) > 1)]
        splits[name] = stated[0] if stated else None
    for name in names:  # such as rnatrain.csv beside rnatest.csv
        for word in ("test", "valid", "val"):
            if "train" in name and (other := name.replace("train", word)) in splits:
                splits[name], splits[other] = splits[name] or "train", splits[other] or WORDS[word]
    may_be_titles = "train" not in splits.values()
    hints = [
        name
        for name, path in parts.items()
        if splits[name] is None and any(split not in (None, "train") for split, _ in path)
        if not (may_be_titles and " " in name)
    ]
    meaning = meaning_of_eval(splits.values())
    return {name: meaning if split == "eval" else split for name, split in splits.items()}, hints


def splits_of_files(root: Path, names: Sequence[str]) -> dict[str, str | None]:
    """Return the split that each file's name states. Refuse a name that only hints that its file is held out."""
    splits, hints = stated_splits(names)
    if hints and len(hints) < len(names):
        fix = (
            "To hold it out, name it like test.csv or validation.csv. To train on it, "
            "remove words such as test and val from its name."
        )
        raise InputError(f"By its name, {root / hints[0]} may be held out. {fix}")
    return splits


def meaning_of_eval(splits: Iterable[str | None]) -> str:
    return "validation" if "test" in splits else "test"


def without_ending(name: str) -> str:
    compression = "|".join(re.escape(suffix) for suffix in DECOMPRESSORS)
    stem = re.sub(rf"({compression})$", "", name, flags=re.IGNORECASE)
    base, _, suffix = stem.rpartition(".")
    return base if base and suffix.lower() not in WORDS else stem
