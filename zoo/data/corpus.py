"""Text for training: from text files, or from Parquet files with a `text` column."""

import unicodedata
import warnings
from pathlib import Path

from zoo.data.parquet import holds_text, read_texts
from zoo.data.sources import split_in, walk
from zoo.data.splits import SPLITS
from zoo.utils.errors import InputError
from zoo.utils.io import read_text
from zoo.utils.system import check_fits

ENDINGS = (".txt", ".text", ".md", ".raw", ".tokens")
HELD_OUT_SHARE = 0.05
BYTES_PER_BYTE = 64  # tokens as int64, and the sort that counts their bigrams


def read_corpus(root: Path) -> dict[str, str]:
    """The text of each split. A missing split is the end of the training text, so no passage is in two."""
    if not root.exists():
        raise InputError(f"task.path: {root} does not exist. Name a text file, or a folder of text or Parquet files.")
    files = sorted(walk(root)) if root.is_dir() else [root]
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    plain = [file for file in files if file not in tables and (file == root or file.suffix.lower() in ENDINGS)]
    if plain and not any(map(holds_text, tables)):
        tables = []
    files = tables or plain
    check_fits("The text", BYTES_PER_BYTE * sum(file.stat().st_size for file in files), "Use less of it.")
    passages: dict[str, list[str]] = {split: [] for split in SPLITS}
    named = {file: split_in(file.relative_to(root).as_posix()) for file in files}
    for file, split in named.items():
        if split and "train" not in named.values():  # perhaps a title, such as "The Turing Test"
            warnings.warn(f"By its name, {file} is {split} text, and is not trained on.", stacklevel=1)
        passages[split or "train"] += read_texts(file) if tables else [read_text(file)]
    texts = {split: "".join(map(_as_lines, found)) for split, found in passages.items()}
    if not texts["train"].strip():
        raise InputError(f"task.path: {root} has no training text, in Parquet or {', '.join(ENDINGS)} files.")
    size = int(HELD_OUT_SHARE * len(texts["train"]))
    for split in ("test", "validation"):
        if not texts[split]:
            end = len(texts["train"]) - size
            texts["train"], texts[split] = texts["train"][:end], texts["train"][end:]
    return texts


def clean(text: str) -> str:
    """One spelling for line ends and for accents."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _as_lines(passage: str) -> str:
    text = clean(passage)
    return text if not text or text.endswith("\n") else f"{text}\n"
