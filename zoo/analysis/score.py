"""Carry out `zoo score`: give each record's log-likelihood under a language model, or each variant's effect."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.analysis.likelihood import Passage, log_likelihoods
from zoo.analysis.predict import Predictor
from zoo.data.codecs.base import MAX_LENGTH
from zoo.data.codecs.text import Text
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.sources.formats.genomes.vcf import Variant, read_variants
from zoo.data.sources.rows import Row
from zoo.runs.model import Model
from zoo.settings.plugins import PathLike
from zoo.tasks.reading import SchemaReader
from zoo.tasks.text import TokenTask
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import counted, transient_progress
from zoo.utils.io import ending, user_path

HEADER = ["id", "log_likelihood"]


def score_table(predictor: Predictor, files: Sequence[PathLike]) -> Iterator[list[Any]]:
    """Yield the header, and then a row for each record, or for each allele of VCF files."""
    (model, reader), task = predictor, predictor.model.task
    if not isinstance(task, TokenTask) or not isinstance(reader, SchemaReader):
        raise InputError(f"zoo score needs a run of lm or mlm, and this one is of {model.task_name}. Try zoo predict.")
    are_variants = {ending(str(file)) == ".vcf" for file in files}
    if len(are_variants) > 1:
        raise InputError("Score VCF files and other files in separate commands, since their columns differ.")
    return (_of_variants if are_variants == {True} else _of_records)(model, task, reader, files)


def _of_records(model: Model, task: TokenTask, reader: SchemaReader, files: Sequence[PathLike]) -> Iterator[list[Any]]:
    inputs = reader.schema.inputs
    assert isinstance(inputs, Text)
    before = np.array(_start_of_a_record(inputs) if task.causal else [], np.int64)

    def passages(row: Row, columns: Sequence[str]) -> list[Passage]:
        tokens = inputs.coder.encode(inputs.text_in(row, columns))[: inputs.max_length]
        if len(tokens) > MAX_LENGTH:
            raise InputError(
                f"{row.where} is longer than the limit of {MAX_LENGTH:,} tokens. Split it, or name parts in BED."
            )
        return [Passage(np.append(before, tokens), max(len(before), bool(task.causal)), len(before) + len(tokens))]

    def count(passage: Passage) -> int:
        return int((~np.isin(passage.tokens[passage.start :], task.gaps.numpy())).sum())

    yield [*HEADER, "tokens"]
    named = ((name, passages(row, roles.input)) for file in files for name, row, roles in reader.rows(file))
    groups = (((name, count(own[0])), own) for name, own in named)
    with transient_progress() as progress:
        for (name, scored), (value,) in progress.track(log_likelihoods(model, task, groups), description="Scoring"):
            yield [name, value if scored else None, scored]


def _start_of_a_record(inputs: Text) -> list[int]:
    """Return the context of a record's first token: the model's start token, or the previous record's line end."""
    has_line_ends = inputs.letters is None or inputs.tokenizer is None
    return inputs.template(texts=1)[0] or (inputs.coder.encode("\n").tolist() if has_line_ends else [])


def _of_variants(model: Model, task: TokenTask, reader: SchemaReader, files: Sequence[PathLike]) -> Iterator[list[Any]]:
    inputs, options = task.inputs, reader.options
    if inputs.letters != "dna":
        raise InputError(f"Variants need a model of DNA, and this one reads {inputs.describe()}. Train it on FASTA.")
    if options.reference is None:
        raise MissingOptionError(f"{files[0]} names variants, and needs their genome.", {"reference": "genome.fa"})
    reference = Reference(options.reference, options.encoding)

    def variants() -> Iterator[Variant]:
        return (one for path in map(user_path, files) for one in read_variants(Path(path), reference, options.encoding))

    total, blank = 0, 0
    for variant in variants():  # a wrong REF is named before any work
        total, blank = total + 1, blank + (not variant.has_known_bases)
    if not total:
        raise InputError("The files have no variants.")
    yield [*HEADER, "chrom", "pos", "ref", "alt"]
    groups = ((one, _alleles(one, reference, task) if one.has_known_bases else []) for one in variants())
    with transient_progress() as progress:
        for one, values in progress.track(log_likelihoods(model, task, groups), total, description="Scoring"):
            yield [one.name, values[1] - values[0] if values else None, one.chromosome, one.start + 1, one.ref, one.alt]
    if blank:
        cause = "where ALT or the genome has something other than A, C, G and T"
        warnings.warn(f"Left {counted(blank, 'row')} blank, {cause}.", stacklevel=1)


def _alleles(variant: Variant, reference: Reference, task: TokenTask) -> list[Passage]:
    """Return the reference and the variant between the same flanks, which fill the model's window.

    A causal model scores all from where they part, and a masked one the tokens in which they differ.
    """
    _, name, start, ref, alt = variant
    flank, end = max((task.seq_len - max(len(ref), len(alt))) // 2, task.seq_len // 4), start + len(ref)
    left, right = reference.fetch(name, start - flank, start), reference.fetch(name, end, end + flank)
    both = [task.tokenizer.encode(task.inputs.normalised(left + own + right)).astype(np.int64) for own in (ref, alt)]
    same_start = _common_start(*both)
    same_end = 0 if task.causal else _common_start(*(tokens[same_start:][::-1] for tokens in both))
    return [Passage(tokens, same_start, len(tokens) - same_end) for tokens in both]


def _common_start(one: np.ndarray, other: np.ndarray) -> int:
    shorter = min(len(one), len(other))
    return int(np.append(one[:shorter] != other[:shorter], True).argmax())
