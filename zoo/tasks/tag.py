"""Predict a class for each letter, word or step of the user's records, or for each base of a genome."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from zoo.data.codecs.base import MAX_LENGTH
from zoo.data.codecs.tags import Tags
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources.formats.genomes.features import BED_ENDINGS, GFF_ENDINGS
from zoo.data.sources.rows import ReadOptions
from zoo.data.splits import TRAIN
from zoo.data.windows import Windows
from zoo.tasks.base import Findings, Splits, register_task
from zoo.tasks.own_records import FINE_TUNING, MIN_STEPS, OwnRecordTask
from zoo.utils.errors import InputError, MissingOptionError, check_positive
from zoo.utils.io import ending

GENOME_WINDOW, NGRAMS = 1024, (3, 5)
STEP_TOKENS, MIN_BATCH, MAX_BATCH = 4096, 2, 32
EPOCHS, MAX_TOKENS = 12, 30_000_000  # of training
VALIDATIONS, SCORED_TOKENS = 10, 2**21  # SCORED_TOKENS limits the scoring of a held-out split of windows


@register_task("tag")
class Tag(OwnRecordTask):
    """Give a class to each letter, word or step of your records, or to each base of a genome.

    Args:
        scored: A column with a 0 or 1 for each position. Only those with a 1 are trained on and scored.
        annotation: For a FASTA genome in `path`: the GFF, GTF or BED file that gives its tags.
        features: The types of GFF feature, or the names in a BED file, that are tagged. Where they overlap, the first
            wins.
        length: Read each record in windows of this many tokens. None takes whole records, and 1,024 for a genome.
        ngrams: As for `classify`. None is [3, 5], but for proteins [], since their n-grams are too many to learn.
        **records: Where the data is, and how to read it.
    """

    def __init__(
        self,
        *,
        scored: str | None = None,
        annotation: Path | None = None,
        features: str | list[str] | None = None,
        length: int | None = None,
        ngrams: tuple[int, ...] | None = None,
        token_dropout: float = 0.0,
        **records: Any,
    ) -> None:
        super().__init__(ngrams=NGRAMS if ngrams is None else ngrams, token_dropout=token_dropout, **records)
        self.has_own_ngrams = ngrams is not None
        check_positive(length=length)
        if (length or 0) > MAX_LENGTH:
            raise InputError(f"length can be at most {MAX_LENGTH:,}.")
        if features and annotation is None:
            raise InputError("task.features chooses from an annotation. Add task.annotation=FILE.")
        if len(self.asked.target) > 1:
            raise InputError("task=tag takes one column of tags. Name only one as task.target.")
        if self.path and ending(self.path.name) in (*BED_ENDINGS, *GFF_ENDINGS):
            raise InputError(f"Name the FASTA genome as task.path, and add task.annotation={self.path}")
        self.asked = replace(self.asked, scored=Roles.named(scored=scored).scored)
        self.reading = replace(self.reading, annotation=annotation).with_features(features)
        self.window = length or (GENOME_WINDOW if annotation else None)
        self.new_targets = Tags(window=self.window)
        self.is_annotated, self.other_preset = bool(annotation), "tag_genome" if annotation else None

    def new_schema(self) -> Schema:
        formats = {format for source in self.sources for format in source.formats.values()}
        if not self.reading.annotation and formats == {"fasta"} and not self.asked.target:
            cause = f"{self.root} has only sequences. Name the GFF or BED file with their features."
            raise MissingOptionError(cause, {"task.annotation": "genes.gff"})
        return super().new_schema()

    def data_schema(self) -> Schema:
        """Return the schema with this task's window, which `zoo eval` can change."""
        schema = super().data_schema()
        assert isinstance(schema.targets, Tags)
        if schema.targets.window != self.window:
            schema = replace(schema, targets=replace(schema.targets, window=self.window))
        return schema

    def encoder(self, dim: int) -> nn.Module:
        inputs, options = self.data_schema().inputs, self.encoder_options
        is_plain = getattr(inputs, "letters", None) == "protein" and not self.has_own_ngrams
        return inputs.encoder(dim, options._replace(ngrams=()) if is_plain else options)

    def for_new_files(self, options: ReadOptions) -> ReadOptions:
        return super().for_new_files(replace(options, features=options.features or self.reading.features))

    @property
    def tags(self) -> Tags:
        tags = self.stated_objective()
        assert isinstance(tags, Tags)
        return tags

    def load(self, seed: int) -> Splits:
        splits = dict(super().load(seed))
        if self.tags.window:
            rows = np.flatnonzero(self.labelled.history.splits == TRAIN)
            splits["train"] = Windows(self.records, rows, self.data_schema().inputs, self.tags).draw
        return splits

    def inspect_data(self) -> Findings:
        self.check_words_are_known()
        if self.tags.has_spans and self.both_strands():
            raise InputError("BIO tags mark a span's first base, which the other strand reads last. Use plain tags.")
        window = self.tags.window or MAX_LENGTH
        tokens, example = int(self.labelled.train_lengths.sum()), self.labelled.train_lengths.clip(max=window).mean()
        batch_size = int(np.clip(round(STEP_TOKENS / example), MIN_BATCH, MAX_BATCH))
        epochs, validations = FINE_TUNING if self.prior.is_pretrained else (EPOCHS, VALIDATIONS)
        steps = max(min(epochs * tokens, MAX_TOKENS) / (batch_size * example), MIN_STEPS)
        every = math.ceil(steps / validations)
        trainer = {"max_steps": validations * every, "eval_every": every, "batch_size": batch_size}
        trainer |= {"eval_examples": max(SCORED_TOKENS // window, 1)} if self.tags.window else {}
        return Findings(min(self.usual_length(), window), trainer=trainer)
