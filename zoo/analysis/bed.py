"""Tag whole genomes, and write the result as BED. Only some windows are in memory at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from zoo.analysis.output_files import writing_output
from zoo.analysis.predict import Predictor
from zoo.analysis.tagging import Tokens, has_no_tag_for_n, probabilities
from zoo.data.codecs.base import MAX_LENGTH
from zoo.data.codecs.tags import Tags
from zoo.data.codecs.text import Text
from zoo.data.sources.formats import format_of
from zoo.data.sources.formats.genomes.annotated import NO_FEATURE, kind_and_strand, unknown_bases
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.sources.rows import Origin, ReadOptions, Row
from zoo.settings.plugins import PathLike
from zoo.tasks.reading import SchemaReader
from zoo.utils.errors import InputError
from zoo.utils.formatting import transient_progress
from zoo.utils.io import user_path

Run = tuple[int, int, int, float]  # of one tag: its start, its end, the tag's number, and the sum of its probabilities


def write_bed(predictor: Predictor, files: Sequence[PathLike], out: Path) -> int:
    """Write an interval for each run of one tag, except `none`, and return their number.

    The score is the run's mean probability, from 0 to 1,000.
    """
    model, reader = predictor
    inputs, tags = (reader.schema.inputs, reader.schema.targets) if isinstance(reader, SchemaReader) else (None, None)
    if not (
        isinstance(reader, SchemaReader) and isinstance(tags, Tags) and isinstance(inputs, Text) and inputs.letters
    ):
        raise InputError("BED is written by a run of task=tag on DNA or proteins. Give out= a .csv file.")
    genomes = _genomes(files, reader.options)
    for file in files if inputs.letters == "protein" else ():
        next(reader.rows(file), None)  # which refuses DNA
    records = (
        Tokens(name, genome.sizes[name], partial(_tokens, inputs, genome, name)) for name, genome in genomes.items()
    )
    window, count = tags.window or min(2 * model.task.seq_len, MAX_LENGTH), 0
    labels = [("_".join(kind.split()), strand or ".") for kind, strand in map(kind_and_strand, tags.names)]
    with writing_output(out, ".bed", files) as stream, transient_progress() as progress:
        bar = progress.add_task("Tagging", total=sum(genome.sizes[name] for name, genome in genomes.items()))

        def tagged(name: str, start: int, probs: np.ndarray) -> Iterator[Run]:
            progress.advance(bar, len(probs))
            if not np.isfinite(probs).all():
                raise InputError(f"The prediction is not finite after {name}:{start}. The run may have diverged.")
            numbers = probs.argmax(1)
            if has_no_tag_for_n(model, inputs):
                numbers[unknown_bases(genomes[name].fetch(name, start, start + len(probs)))] = -1
            return _runs(start, numbers, probs)

        for name, parts in groupby(probabilities(model, inputs, window, records), key=lambda part: part[0]):
            for start, end, tag, total in _joined(run for part in parts for run in tagged(*part)):
                if tag >= 0 and tags.names[tag] != NO_FEATURE:
                    kind, strand = labels[tag]
                    stream.write(
                        f"{name}\t{start}\t{end}\t{kind}\t{round(1000 * total / (end - start))}\t{strand}\n".encode()
                    )
                    count += 1
    return count


def _genomes(files: Sequence[PathLike], options: ReadOptions) -> dict[str, Reference]:
    """Return the file of each sequence that has letters."""
    genomes: dict[str, Reference] = {}
    for path in map(user_path, files):
        if path.is_file() and format_of(path, options) != "fasta":
            raise InputError(
                f"BED is written for FASTA files, and {path} is not one. For a table, give out= a .csv file."
            )
        genome = Reference(path, options.encoding)
        if twice := [name for name in genome.sizes if name in genomes]:
            raise InputError(
                f"{path} and {genomes[twice[0]].path} both have {twice[0]!r}. Predict each file in its own command."
            )
        genomes |= {name: genome for name, size in genome.sizes.items() if size}
    return genomes


def _tokens(inputs: Text, genome: Reference, name: str, window: slice) -> np.ndarray:
    letters = genome.fetch(name, window.start, window.stop)
    row = Row({"sequence": letters}, Origin(str(genome.path)), f"{name}:{window.start}-{window.start + len(letters)}")
    (array, _), firsts = inputs.positions(row, ["sequence"], by_word=False)
    return array[firsts]


def _runs(start: int, numbers: np.ndarray, probs: np.ndarray) -> Iterator[Run]:
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2))
    columns = (
        start + firsts,
        start + np.append(firsts[1:], len(numbers)),
        numbers[firsts],
        np.add.reduceat(probs.max(1), firsts),
    )
    return zip(*(column.tolist() for column in columns), strict=True)


def _joined(runs: Iterable[Run]) -> Iterator[Run]:
    """Join the runs that the border between two windows has cut."""
    for tag, own in groupby(runs, key=lambda run: run[2]):
        starts, ends, _, totals = zip(*own, strict=True)
        yield starts[0], ends[-1], tag, sum(totals)
