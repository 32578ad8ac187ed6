"""Define what `classify`, `regress` and `tag` share: the user's own records, whose schema is decided by rules."""

from dataclasses import replace
from typing import Any

import numpy as np

from zoo.data.codecs.base import EncoderOptions, TargetCodec
from zoo.data.codecs.text import ModelText, Text
from zoo.data.schema.decide import decide_schema
from zoo.data.schema.input_kinds import InputOptions
from zoo.data.schema.schema import Roles, Schema
from zoo.models.strands import BothStrands
from zoo.tasks.records import RecordTask
from zoo.utils.errors import InputError

MIN_STEPS, CHECKED_RECORDS = 300, 32
FINE_TUNING = 4, 6  # epochs and validations, for a pretrained model
USUAL_LENGTH = 0.95  # the quantile that sets the time scale of implicit filters


class OwnRecordTask(RecordTask):
    """An OwnRecordTask trains on the user's own records.

    Args:
        target: The column to predict, or several. None takes `label` or `target`, or the column that is left.
        time: For a long table: the rows of each `id`, in order of this column, are one series.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes letters or bytes.
        ngrams: Each letter or byte also gets the embeddings of the n-grams of these sizes that end there. With [], only
            the mixer sees a token's neighbours.
        token_dropout: The share of a text's tokens that is hidden in training.
        channels_first: Whether an array is (channels, steps). None takes for time the axis that varies, or that is at
            least four times the other.
        reverse_complement: Read DNA on both strands, so that a sequence and its reverse complement get the same
            prediction. None does so for a genome with `annotation`, and if the run that `init` names does.
        **files: Where the data is, and how to read it.
    """

    most_validation = 5000
    seq_len = 1  # a run takes it from the data
    new_targets: TargetCodec

    def __init__(
        self,
        *,
        target: str | list[str] | None = None,
        time: str | None = None,
        tokenizer: str | None = None,
        ngrams: tuple[int, ...] = (3, 5),
        token_dropout: float = 0.08,
        channels_first: bool | None = None,
        reverse_complement: bool | None = None,
        **files: Any,
    ) -> None:
        super().__init__(**files)
        if self.path is None and self.dataset is None:
            raise InputError(
                "This task needs your data. Add task.path=FILE_OR_DIR, or task.dataset=OWNER/NAME for the Hub."
            )
        if not 0 <= token_dropout < 1 or min(ngrams, default=2) < 2:
            raise InputError("token_dropout must be from 0 to below 1, and each of ngrams at least 2.")
        named = Roles.named(target=target, time=time)
        self.asked = replace(self.asked, target=named.target, time=named.time)
        self.tokenizer, self.encoder_options = tokenizer, EncoderOptions(ngrams, token_dropout)
        self.input_options, self.reverse_complement = InputOptions(channels_first=channels_first), reverse_complement

    def new_schema(self) -> Schema:
        schema = decide_schema(self.sources[0], self.asked, self.input_options, self.new_targets, self.prior.base)
        if isinstance(schema.inputs, Text):
            schema = replace(schema, inputs=self.prior.tokenized(schema.inputs, self.tokenizer))
        elif self.prior.is_pretrained:
            raise InputError(f"The model that init names reads text, and the input is {schema.inputs.describe()}.")
        elif self.tokenizer:
            raise InputError(f"task.tokenizer is for text, and the input is {schema.inputs.describe()}.")
        return _on_both_strands(schema) if self._wants_both_strands(schema) else schema

    def both_strands(self) -> BothStrands | None:
        inputs = self.data_schema().inputs
        if not isinstance(inputs, Text) or not inputs.both_strands:
            return None
        return BothStrands(inputs.complement(), getattr(self.stated_objective(), "mirrored", ()))

    def _wants_both_strands(self, schema: Schema) -> bool:
        if self.reverse_complement is not None or getattr(schema.inputs, "letters", None) != "dna":
            return bool(self.reverse_complement)
        return bool(
            self.reading.annotation or (self.prior.base and getattr(self.prior.base.inputs, "both_strands", False))
        )

    def usual_length(self) -> int:
        return max(int(np.quantile(self.labelled.train_lengths, USUAL_LENGTH)), 2)

    def check_words_are_known(self) -> None:
        if isinstance(inputs := self.data_schema().inputs, ModelText):
            inputs.check_known(self.labelled.splits["train"].sample(CHECKED_RECORDS).whole())

    def loaded_digest(self, load: Any) -> str | None:
        inputs = self.data_schema().inputs
        return inputs.coder.key if isinstance(inputs, Text) else None


def _on_both_strands(schema: Schema) -> Schema:
    inputs, columns = schema.inputs, len(schema.roles.input)
    if not isinstance(inputs, Text) or inputs.letters != "dna" or columns > 1:
        has = inputs.describe() + (f" in {columns} columns" if columns > 1 else "")
        raise InputError(f"task.reverse_complement is for one column of DNA, and the input is {has}.")
    if inputs.max_length:
        cause = "task.max_length keeps the start of a record, which is its end on the other strand."
        raise InputError(f"{cause} With task.reverse_complement, cut the records yourself.")
    inputs.complement()  # refuses a tokenizer without a token for each base, before the data is read
    return replace(schema, inputs=replace(inputs, both_strands=True))
