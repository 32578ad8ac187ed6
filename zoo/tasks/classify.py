"""Classification and regression of the user's own records, with no code."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.data.codecs.base import MAX_LENGTH, EncoderOptions, TargetCodec
from zoo.data.codecs.classes import Classes
from zoo.data.codecs.numbers import Numbers
from zoo.data.codecs.text import ModelText, Text
from zoo.data.schema.decide import decide_schema
from zoo.data.schema.input_kinds import InputOptions
from zoo.data.schema.schema import Roles, Schema
from zoo.tasks.base import Findings, register_task
from zoo.tasks.records import RecordTask
from zoo.utils.errors import InputError, check_divides, check_positive

BATCH_SIZE, VALIDATIONS, MIN_STEPS = 32, 20, 300
EPOCHS, AT_TOKENS = 15, 700_000  # and as one over the square root of the training tokens
MIN_EPOCHS, MAX_EPOCHS = 3, 100
FINE_TUNING = 4, 6  # epochs and validations, for a pretrained model
CHECKED_RECORDS = 32
USUAL_LENGTH = 0.95  # the quantile that sets the time scale of implicit filters


@register_task("classify")
class Classify(RecordTask):
    """Classify your own sequences, series, texts, images or clips.

    Args:
        target: The column to predict, or several. None takes `label` or `target`, or the column that is left.
        time: For a long table: the rows of each `id`, in order of this column, are one series.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes letters or bytes.
        ngrams: Each letter or byte also gets the embeddings of the n-grams of these sizes that end there. With [], only
            the mixer sees a token's neighbours.
        token_dropout: The share of a text's tokens that is hidden in training.
        max_length: Keep only this many tokens from the start of each record. None keeps all.
        channels_first: Whether an array is (channels, steps). None takes for time the axis that varies, or that is at
            least four times the other.
        size: The side to which images are scaled, whole.
        patch: The side of an image's patches.
        stride: The samples of audio, at 16 kHz, in a token.
        **files: Where the data is, and how to read it.
    """

    most_validation = 5000
    seq_len = 1  # a run takes it from the data
    new_targets: TargetCodec = Classes()

    def __init__(
        self,
        *,
        target: str | list[str] | None = None,
        time: str | None = None,
        tokenizer: str | None = None,
        ngrams: tuple[int, ...] = (3, 5),
        token_dropout: float = 0.08,
        max_length: int | None = None,
        channels_first: bool | None = None,
        size: int = 32,
        patch: int = 4,
        stride: int = 160,
        **files: Any,
    ) -> None:
        super().__init__(**files)
        if self.path is None and self.dataset is None:
            raise InputError("It needs your data. Add task.path=FILE_OR_DIR, or task.dataset=OWNER/NAME for the Hub.")
        check_positive(max_length=max_length, size=size, patch=patch, stride=stride)
        check_divides("patch", patch, "size", size)
        if not 0 <= token_dropout < 1 or min(ngrams, default=2) < 2:
            raise InputError("token_dropout must be from 0 to below 1, and each of ngrams at least 2.")
        if (max_length or 0) > MAX_LENGTH:
            raise InputError(f"max_length can be at most {MAX_LENGTH:,}.")
        named = Roles.named(target=target, time=time)
        self.asked = replace(self.asked, target=named.target, time=named.time)
        self.tokenizer, self.encoder_options = tokenizer, EncoderOptions(ngrams, token_dropout)
        self.input_options = InputOptions(
            max_length=max_length, channels_first=channels_first, size=size, patch=patch, stride=stride
        )

    def new_schema(self) -> Schema:
        schema = decide_schema(self.sources[0], self.asked, self.input_options, self.new_targets, self.prior.base)
        if isinstance(schema.inputs, Text):
            return replace(schema, inputs=self.prior.tokenized(schema.inputs, self.tokenizer))
        if self.prior.is_pretrained:
            raise InputError(f"The model that init names reads text, and the input is {schema.inputs.describe()}.")
        if self.tokenizer:
            raise InputError(f"task.tokenizer is for text, and the input is {schema.inputs.describe()}.")
        return schema

    def inspect_data(self) -> Findings:
        lengths = self.labelled.train_lengths
        if isinstance(inputs := self.data_schema().inputs, ModelText):
            inputs.check_known(self.labelled.splits["train"].sample(CHECKED_RECORDS).whole())
        epochs = np.clip(EPOCHS * math.sqrt(AT_TOKENS / int(lengths.sum())), MIN_EPOCHS, MAX_EPOCHS)
        epochs, validations = FINE_TUNING if self.prior.is_pretrained else (epochs, VALIDATIONS)
        every = math.ceil(max(epochs * len(lengths) / BATCH_SIZE, MIN_STEPS) / validations)
        trainer = {"max_steps": validations * every, "eval_every": every, "batch_size": BATCH_SIZE}
        return Findings(max(int(np.quantile(lengths, USUAL_LENGTH)), 2), trainer=trainer)

    def loaded_digest(self, load: Any) -> str | None:
        inputs = self.data_schema().inputs
        return inputs.coder.key if isinstance(inputs, Text) else None


@register_task("regress")
class Regress(Classify):
    """Predict one number or several from your own sequences, series or texts."""

    new_targets = Numbers()

    def new_schema(self) -> Schema:
        if self.sources[0].media:
            raise InputError("Folders name classes. For a regression on files, put them in a Parquet table.")
        return super().new_schema()
