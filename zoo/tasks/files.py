"""Define what the tasks on users' files share: their options, their sources, and what they take from a stored run."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources import hub
from zoo.data.sources.formats import FORMATS
from zoo.data.sources.rows import ReadOptions
from zoo.data.sources.source import MEDIA, Source, sources_at
from zoo.tasks.base import Prior, Task
from zoo.utils.errors import InputError, unknown
from zoo.utils.formatting import some_of


class FileTask(Task):
    """A FileTask trains on the records of some files.

    Args:
        path: A file, a folder of files, or a folder per class.
        dataset: In place of `path`, a data set on the Hub, as OWNER/NAME or OWNER/NAME/FOLDER.
        test_path: Your own test split. None takes what the files state, or else a tenth of the training data.
        validation_path: Your own validation split. None takes what the files state, or else holds out training data.
        reference: For BED intervals in `path`: their genome, as a FASTA file or a folder of those.
        format: One of csv, tsv, xlsx, jsonl, parquet, fasta, fastq, bed, conll, ts, arff, ucr, numpy and lines. None
            goes by the file's ending and its first lines.
        encoding: The encoding of text files, such as cp1252. None is UTF-8, or UTF-16 with a byte-order mark.
        header: Whether a table's first row names its columns. If not, they are column1, column2 and so on.
        input: The column to read, or several. None takes `text` or `sequence`, or the column that is left.
        id: The column that names each record, or several. None takes `id`.
        split: The column that states each record's split, or several such as is_val. None takes `split` and `is_test`.
        group: A column whose records must stay in one split, such as a patient's. None takes `speaker_id`.
        ignore: Columns that have no role.
    """

    media: tuple[str, ...] = MEDIA  # the kinds of file that it takes from a folder per class
    prior = Prior()

    def __init__(
        self,
        *,
        path: Path | None = None,
        dataset: str | None = None,
        test_path: Path | None = None,
        validation_path: Path | None = None,
        reference: Path | None = None,
        format: str | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        input: str | list[str] | None = None,
        id: str | list[str] | None = None,
        split: str | list[str] | None = None,
        group: str | None = None,
        ignore: str | list[str] | None = None,
    ) -> None:
        self.path, self.dataset, self.held_out = path, dataset, {"validation": validation_path, "test": test_path}
        self.reading = replace(read_options(format, encoding, header), reference=reference)
        self.asked = Roles.named(input=input, id=id, split=split, group=group, ignore=ignore)

    @abstractmethod
    def data_schema(self) -> Schema: ...

    def take_prior(self, prior: Prior) -> None:
        self.prior = prior

    def for_new_files(self, options: ReadOptions) -> ReadOptions:
        return replace(options, reference=options.reference or self.reading.reference)

    def data_notes(self) -> list[str]:
        tables = [file.name for source in self.sources for file in source.formats]
        tables += [self.reading.annotation.name] if self.reading.annotation else []
        return [f"Files: {some_of(tables)}"] * bool(tables) + [self.data_schema().describe()]

    @cached_property
    def root(self) -> Path:
        return self.path or hub.download(self.dataset or "")

    @cached_property
    def sources(self) -> list[Source]:
        roles = self.asked if self.prior.schema is None else self.prior.schema.roles
        return sources_at(self.root, self.held_out, self.reading.knowing(roles.known_names), self.media)


def read_options(format: str | None, encoding: str | None, header: bool | None) -> ReadOptions:
    """Check the user's options for reading files."""
    if format is not None and format not in FORMATS:
        raise unknown("task.format", format, FORMATS)
    if encoding is not None:
        import webencodings

        if webencodings.lookup(encoding) is None:
            raise InputError(
                f"Unknown task.encoding {encoding!r}. Usual ones are cp1252, latin1, cp1251 and shift_jis."
            )
    return ReadOptions(format=format, encoding=encoding, header=header)
