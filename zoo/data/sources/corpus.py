"""Read training text from text files, or from Parquet files with a `text` column, without holding it all in memory."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from zoo.data.cache import remembered
from zoo.data.sources.files import NOTES, File, content_digest, list_files, warn_of
from zoo.data.sources.formats import offer_encoding, parquet
from zoo.data.sources.names import splits_of_files, stated_splits
from zoo.data.splits import SPLITS
from zoo.utils.errors import EncodingError, InputError
from zoo.utils.io import read_text_chunks

ENDINGS = (".txt", ".text", ".md", ".raw", ".tokens")
HELD_OUT_SHARE = 0.05
CHUNK_CHARACTERS = 2**21
PASSAGE = 200  # characters, which two texts do not share by chance


class Corpus:
    """A Corpus gives the text under a path, by split.

    A split without files of its own is cut from the end of the training text, so no passage is in two splits.
    """

    def __init__(self, root: Path, encoding: str | None = None) -> None:
        if not root.exists():
            raise InputError(f"task.path: {root} does not exist. Name a text or Parquet file, or a folder of them.")
        self.encoding = encoding
        self.root, files = root, sorted(list_files(root), key=lambda file: file.path)
        tables = [file for file in files if file.suffix == ".parquet"]
        plain = [file for file in files if file.suffix in ENDINGS or (root.is_file() and not tables)]
        self.files = plain if plain and not any(parquet.text_column(file.path) for file in tables) else tables
        if root.is_dir():
            self.files = _without_copies([file for file in self.files if not NOTES.fullmatch(file.name)])
            used = set(self.files)
            others = [file for file in files if file not in used and file.suffix and not NOTES.fullmatch(file.name)]
            warn_of("copies, and files of other types", [file.path for file in others])
        self._stated = splits_of_files(root, [file.name for file in self.files] if root.is_dir() else [])

    def chunks(self, split: str) -> Iterator[str]:
        """Yield the text of a split, in pieces that end with a line where they can."""
        source, start, stop = self._spans[split]
        position = 0
        for chunk in regrouped(self._read(source)):
            if part := chunk[max(start - position, 0) : stop - position]:
                yield part
            position += len(chunk)
            if position >= stop:
                return

    def training_text_files(self) -> list[File]:
        return [f for f in self.files if f.suffix != ".parquet" and (self._stated.get(f.name) or "train") == "train"]

    def fingerprint(self, vocabulary: list[str] | None) -> str:
        """Hash `repr(({split: text}, vocabulary))`. Runs are named by this hash, so its form must not change."""

        def hash_content() -> str:
            digest = hashlib.sha256(b"({")
            for split in SPLITS:
                digest.update(f"{'' if split == 'train' else ', '}{split!r}: ".encode())
                for piece in self._repr(split):
                    digest.update(piece.encode(errors="replace"))
            digest.update(f"}}, {vocabulary!r})".encode(errors="replace"))
            return digest.hexdigest()[:16]

        return remembered(self.files, ("text", self.root.is_dir(), self.encoding, vocabulary), hash_content)

    def _repr(self, split: str) -> Iterator[str]:
        """Yield the `repr` of a split's text, in pieces. It has double quotes if the text has only single ones."""
        has_double, has_single = (any(mark in chunk for chunk in self.chunks(split)) for mark in "\"'")
        quote, forcing = ('"', "'") if has_single and not has_double else ("'", '"')
        yield quote
        for chunk in self.chunks(split):
            yield repr(forcing + chunk)[2:-1]  # the added mark makes it choose the same quotes, and is cut off again
        yield quote

    @cached_property
    def _spans(self) -> dict[str, tuple[str, int, int]]:
        """Map each split to the split whose files hold its text, and to its start and end in them, in characters."""
        sizes = {split: sum(map(len, regrouped(self._read(split)))) for split in SPLITS}
        if not any(chunk.strip() for chunk in self._read("train")):
            raise InputError(f"task.path: {self.root} has no training text, in Parquet or {', '.join(ENDINGS)} files.")
        self._check_held_out_text_is_apart()
        spans = {split: (split, 0, size) for split, size in sizes.items()}
        end, size = sizes["train"], int(HELD_OUT_SHARE * sizes["train"])
        for split in ("test", "validation"):
            if not sizes[split]:
                spans[split], end = ("train", end - size, end), end - size
        return spans | {"train": ("train", 0, end)}

    def _check_held_out_text_is_apart(self) -> None:
        """Refuse a file of no stated split, such as the whole text, from which held-out files were cut."""
        passages = {}
        for file in self.files:
            if self._stated.get(file.name) in ("validation", "test"):
                text = next(regrouped(_read_file(file, self.encoding)))
                passages[text[len(text) // 2 :][:PASSAGE]] = file
        unstated = [file for file in self.files if self._stated.get(file.name) is None] if passages else []
        for file in unstated:
            before = ""
            for chunk in regrouped(_read_file(file, self.encoding)):
                for passage, held_out in passages.items():
                    if len(passage) == PASSAGE and passage in before + chunk:
                        raise InputError(
                            f"{file.path} holds the text of {held_out.path}, which is held out. "
                            f"Move {file.name} out of the folder."
                        )
                before = chunk[-PASSAGE:]

    def _read(self, split: str) -> Iterator[str]:
        """Yield the text of the files that are stated to be of a split. Each file and each row ends with a line end."""
        for file in self.files:
            if (self._stated.get(file.name) or "train") == split:
                yield from _read_file(file, self.encoding)


def clean(text: str) -> str:
    """Return the text with Unix line ends and composed accents (NFC)."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _without_copies(files: list[File]) -> list[File]:
    """Drop duplicate files. Of files with the same content, keep one that is held out, or else the first."""
    sizes = Counter(file.size for file in files)
    kept: dict[object, File] = {}
    splits = stated_splits([file.name for file in files])[0]
    for file in sorted(files, key=lambda file: splits[file.name] in (None, "train")):
        key: object = file
        if sizes[file.size] > 1:
            key = content_digest(file)
        kept.setdefault(key, file)
    return sorted(kept.values(), key=lambda file: file.path)


def _read_file(file: File, encoding: str | None) -> Iterator[str]:
    if file.suffix == ".parquet":
        for text in map(clean, parquet.read_texts(file.path)):
            yield text if not text or text.endswith("\n") else f"{text}\n"
        return
    last = "\n"
    try:
        for chunk in read_text_chunks(file.path, encoding):
            last = chunk[-1:] or last
            yield chunk
    except EncodingError as error:
        raise offer_encoding(error) from None
    if last != "\n":
        yield "\n"


def regrouped(pieces: Iterable[str]) -> Iterator[str]:
    """Regroup text into large chunks that end after a line or else a word, so no accent or token is cut in two."""
    waiting: list[str] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size >= CHUNK_CHARACTERS:
            text = "".join(waiting)
            cut = next(place for place in (text.rfind("\n") + 1, text.rfind(" "), size) if place > 0)
            yield unicodedata.normalize("NFC", text[:cut])
            waiting, size = [text[cut:]], size - cut
    yield unicodedata.normalize("NFC", "".join(waiting))
