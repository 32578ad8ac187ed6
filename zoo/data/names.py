"""The splits that the names of files and folders state. A word in a title states none."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from zoo.utils.io import DECOMPRESSORS

WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devel"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # the test split, unless there is one
}
FILLERS = ("set", "data", "split", "of", "part")


def split_word_in(name: str) -> tuple[str | None, str]:
    """The split that a word of the name stands for, and its other words. Numbers do not count."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=train|test|val)", " ", name).lower())
    for place in reversed(range(len(words))):
        if split := WORDS.get(re.sub("(set|data)$", "", words[place])):
            others = words[:place] + words[place + 1 :]
            return split, "_".join(word for word in others if word not in FILLERS)
    return None, "_".join(word for word in words if word not in FILLERS)


def stated_splits(names: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """The split of each of some files, and those whose names only hint at one that is held out.

    A name states a split if it says nothing else, as `test.csv` does, or if another differs from it only there.
    """
    parts = {name: [split_word_in(part) for part in _without_ending(name).split("/")] for name in names}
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


def meaning_of_eval(splits: Iterable[str | None]) -> str:
    return "validation" if "test" in splits else "test"


def _without_ending(name: str) -> str:
    compression = "|".join(re.escape(suffix) for suffix in DECOMPRESSORS)
    stem = re.sub(rf"({compression})$", "", name, flags=re.IGNORECASE)
    base, _, suffix = stem.rpartition(".")
    return base if base and suffix.lower() not in WORDS else stem
