"""Find the records under one path: those of its tables, or its files in a folder per class."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from zoo.data.cache import digests_of, remembered
from zoo.data.sources import folders, formats
from zoo.data.sources.files import NOTES, File, list_files, media_kind, warn_of
from zoo.data.sources.formats import BY_ENDING, FORMATS, SEQUENCES, arrays, format_of, parquet
from zoo.data.sources.formats.genomes.annotated import check_chromosomes
from zoo.data.sources.names import (
    own_name,
    partition_values,
    split_word_in,
    splits_of_files,
    without_ending,
    without_split_word,
)
from zoo.data.sources.rows import ReadOptions, Row
from zoo.utils.errors import InputError

CLUTTER = (".db", ".ini", ".md", ".pdf", ".html", ".py", ".ipynb", ".fai", ".crc")  # skipped without a word
FILE_NAMES = ("file_name", "folder_name")  # the columns that say where a record lies
MEDIA = ("image", "audio", "text")


@dataclass(frozen=True)
class Table:
    """A Table gives rows that have the same columns."""

    name: str
    rows: Callable[[], Iterable[Row]]
    split: str | None = None  # the split that its name or the user states


class Source:
    """A Source finds the tables under a path. It prefers Parquet, then media in a folder per class, then other tables.

    Args:
        root: A file or a folder.
        options: How to read its files.
        media: The kinds of file to take from folders.
        split: The split of all records, whatever the files say.
        held_out: Paths that have sources of their own, though they may lie under this one.
    """

    def __init__(
        self,
        root: Path,
        options: ReadOptions,
        media: Sequence[str] = MEDIA,
        split: str | None = None,
        held_out: Sequence[Path] = (),
    ) -> None:
        if not root.exists():
            raise InputError(f"{root} does not exist.")
        self.root, self.options, self.split = root, options, split
        files = [file for file in list_files(root) if root.is_file() or not NOTES.fullmatch(file.name)]
        for path in held_out:
            if path != root:
                files = [file for file in files if not f"{file.location}{os.sep}".startswith(f"{path}{os.sep}")]
        companions = {file.location for file in options.companions}
        files = [file for file in files if root.is_file() or file.location not in companions]
        self.lists = [file for file in files if file.name.lower() in folders.SPLIT_LISTS]
        self.formats = table_formats([file for file in files if file not in self.lists], options)
        self.media = [] if options.format else _media_in_folders(files, media, self.formats)
        if self.media:
            self.formats = {}
        elif not self.formats:
            in_folders = f", and no folder per class with {' or '.join(media)} files" if media else ""
            fix = f"To name the format, set task.format to one of {', '.join(FORMATS)}."
            raise InputError(f"{root} has no file in a format that is read{in_folders}. {fix}")
        partners = {arrays.targets_beside(file.path) for file in self.formats if file.suffix == ".npy"} - {None}
        self.formats = {file: format for file, format in self.formats.items() if file.path not in partners}
        self.files = [*self.formats, *self.media, *(list_files(path)[0] for path in sorted(filter(None, partners)))]
        used = {file.location for file in self.files + self.lists}
        self.unread = [file.location for file in files if file.location not in used and file.suffix not in CLUTTER]

    @cached_property
    def digests(self) -> list[bytes]:
        """Return the hash of each file's content."""
        return digests_of(self.files)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file, content in zip(self.files, self.digests, strict=True):
            digest.update(file.name.encode(errors="replace") + content)
        for content in digests_of(companions) if (companions := self.options.companions) else ():
            digest.update(content)
        listed = [(file.name.lower(), sorted(lines)) for file, lines in folders.listed_names(self.lists).items()]
        digest.update(repr(listed).encode())
        return digest.hexdigest()[:16]

    def tables(self, known: Iterable[str] = ()) -> list[Table]:
        """Return the tables. `known` adds column names by which a header is recognised to those of the options."""
        if rows := self._folder_rows:
            return [Table(str(self.root), lambda: rows, self.split)]
        options = self.options.knowing(known)
        return [Table(f.location, partial(self._read, f, options), self._splits[f.name]) for f in self.formats]

    @cached_property
    def file_names(self) -> dict[File, dict[str, str]]:
        """Return each table's `file_name` and `folder_name`, without the word that states its split."""
        names, suffixes = {}, {file.suffix for file in self.formats}
        for file in self.formats:
            has_ending = file.suffix in (*BY_ENDING, ".txt") or len(suffixes) == 1  # unlike E.coli beside E.faecalis
            above = [name for name in file.name.split("/")[:-1] if "=" not in name]
            own = [own_name(file.name if has_ending else f"{file.name}.fa"), *reversed(above)]
            if self._splits[file.name] and not self.split:
                own = list(map(without_split_word, own))
            names[file] = {"file_name": own[0], "folder_name": next(filter(None, own[1:]), "")}
        return names

    def declared_classes(self, column: str) -> list[str]:
        """Return the classes that the Parquet files name for a column, in their order."""
        parquets = [file.path for file, format in self.formats.items() if format == "parquet"]
        return [name for path in parquets for name in parquet.declared_classes(path).get(column, [])]

    def split_of(self, file: File) -> str | None:
        return self._splits[file.name]

    def training_files(self) -> list[File]:
        return [file for file in self.formats if self._splits[file.name] in (None, "train")]

    @property
    def names_state_splits(self) -> bool:
        return any(self._splits.values())

    @cached_property
    def _folder_rows(self) -> list[Row]:
        warn_of("copies in another format, and files of other types", self.unread)
        return folders.read(self.root, self.media, self.lists, self.options.encoding) if self.media else []

    @cached_property
    def _splits(self) -> Mapping[str, str | None]:
        if self.root.is_file() or self.split:
            return {file.name: self.split for file in self.formats}
        return splits_of_files(self.root, [file.name for file in self.formats])

    def _read(self, file: File, options: ReadOptions) -> Iterator[Row]:
        """Yield a file's rows, with the cells of its path added: partition values, and its names if they are known."""
        named = {column: name for column, name in self.file_names[file].items() if column in options.known}
        shared = named | partition_values(file.name)
        for row in formats.read(file.path, self.formats[file], options):
            if shared:
                row.cells = shared | row.cells
            yield row


def table_formats(files: Sequence[File], options: ReadOptions) -> dict[File, str]:
    """Return the files that hold records, with their formats. Of a table in several formats, one is read."""
    if options.format:
        own = [file for file in files if file.suffix in FORMATS[options.format].endings]
        return dict.fromkeys(own or [file for file in files if file.suffix not in CLUTTER] or files, options.format)
    by_ending: dict[str, str | None] = {}  # for an ending that states no format, its first file stands for all
    found = {}
    for file in files:
        if file.suffix in BY_ENDING:
            found[file] = format_of(file.path, options)
        elif media_kind(file.name) in (None, "text") and (file.suffix not in CLUTTER or len(files) == 1):
            if file.suffix not in by_ending:
                by_ending[file.suffix] = format_of(file.path, options)
            found[file] = by_ending[file.suffix]
    if not options.reference and any(file.suffix not in FORMATS["bed"].endings and own for file, own in found.items()):
        found = {file: format for file, format in found.items() if format != "bed"}  # such as a genome's annotation
    present = set(found.values())
    if "parquet" in present or "ts" in present:  # such sets come with notes in tables, or again in other formats
        left_out: set[str | None] = present - {"parquet"} if "parquet" in present else {"arff", "ucr"}
        found = {
            file: format
            for file, format in found.items()
            if format not in left_out or _is_missed(file, found, left_out)
        }
    ranked = [(file, name) for name in FORMATS for file, format in found.items() if format == name]
    best = {without_ending(file.name): name for file, name in reversed(ranked)}
    return {file: name for file, name in sorted(ranked) if best[without_ending(file.name)] == name}


def _is_missed(file: File, formats: Mapping[File, str | None], left_out: set[str | None]) -> bool:
    """Test whether a file's name states a split that none of the kept files has."""
    split = split_word_in(without_ending(file.name))[0]
    kept = (other for other, format in formats.items() if format and format not in left_out)
    return split is not None and all(split_word_in(without_ending(other.name))[0] != split for other in kept)


def _media_in_folders(files: Sequence[File], kinds: Sequence[str], tables: Mapping[File, str]) -> list[File]:
    """Return the files of one kind, since images may have their notes or transcripts beside them."""
    media = [f for f in files if "/" in f.name and media_kind(f.name) in kinds and tables.get(f) not in SEQUENCES]
    counts = Counter(media_kind(file.name) for file in media)
    kind = max(counts, key=lambda kind: (kind != "text", counts[kind]), default=None)
    media = [file for file in media if media_kind(file.name) == kind]
    are_notes = len({file.name.rpartition("/")[0] for file in media}) == 1 and tables
    return [] if are_notes or "parquet" in tables.values() else media


def sources_at(
    path: Path, held_out: Mapping[str, Path | None], options: ReadOptions, media: Sequence[str]
) -> list[Source]:
    """Return the source of `task.path`, and those of the paths that are given for held-out splits."""
    given = {split: own for split, own in held_out.items() if own}
    return checked(
        [Source(own, options, media, split, list(given.values())) for split, own in [(None, path), *given.items()]]
    )


def checked(sources: list[Source]) -> list[Source]:
    """Return the sources unchanged, after checking that their genome fits its annotation, if they have one."""
    if (options := sources[0].options).annotation:
        files = {file: format for source in sources for file, format in source.formats.items()}
        if set(files.values()) != {"fasta"}:
            raise InputError(f"task.annotation is for a FASTA genome, but {sources[0].root} is not FASTA.")
        remembered(
            [*files, *options.companions], "chromosomes", lambda: check_chromosomes([f.path for f in files], options)
        )
    return sources


def joint_fingerprint(sources: Sequence[Source]) -> str:
    first, *others = (source.fingerprint for source in sources)
    splits = [source.split for source in sources]
    return hashlib.sha256(repr((first, others, splits)).encode()).hexdigest()[:16] if others else first
