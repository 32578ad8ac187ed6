"""One labelled file."""

import os
from dataclasses import dataclass
from pathlib import Path

from zoo.utils.io import read_bytes


@dataclass(frozen=True)
class Item:
    name: str  # for messages
    content: bytes | str  # or the file that holds it
    label: str
    split: str  # "train" unless the source says otherwise
    speaker: str

    def read(self) -> bytes:
        return read_bytes(Path(self.content)) if isinstance(self.content, str) else self.content


def speaker_of(file_name: str) -> str:
    """Speech Commands names its clips `<speaker>_nohash_<n>`. Any other file is its own speaker."""
    return os.path.splitext(os.path.basename(file_name))[0].partition("_nohash_")[0]  # noqa: PTH119, PTH122
