"""One labelled file."""

from dataclasses import dataclass
from pathlib import Path

from zoo.utils.io import read_bytes


@dataclass(frozen=True)
class Item:
    name: str  # for messages
    content: bytes | Path
    label: str
    split: str  # "train" unless the source says otherwise
    speaker: str

    def read(self) -> bytes:
        return read_bytes(self.content) if isinstance(self.content, Path) else self.content


def speaker_of(file_name: str) -> str:
    """Speech Commands names its clips `<speaker>_nohash_<n>`. Any other file is its own speaker."""
    return Path(file_name).stem.partition("_nohash_")[0]
