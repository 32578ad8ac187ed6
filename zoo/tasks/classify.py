"""Classify the user's own records, or predict numbers from them, with no code from the user."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from zoo.data.codecs.base import MAX_LENGTH, TargetCodec
from zoo.data.codecs.classes import Classes
from zoo.data.codecs.numbers import Numbers
from zoo.data.schema.schema import Schema
from zoo.tasks.base import Findings, register_task
from zoo.tasks.own_records import FINE_TUNING, MIN_STEPS, OwnRecordTask
from zoo.utils.errors import InputError, check_divides, check_positive

BATCH_SIZE, VALIDATIONS = 32, 20
EPOCHS, AT_TOKENS = 15, 700_000  # the epochs at that many training tokens. They scale with 1 / sqrt(tokens)
MIN_EPOCHS, MAX_EPOCHS = 3, 100


@register_task("classify")
class Classify(OwnRecordTask):
    """Classify your own sequences, series, texts, images or clips.

    Args:
        max_length: Keep only this many tokens from the start of each record. None keeps all.
        size: The side to which images are scaled, whole.
        patch: The side of an image's patches.
        stride: The samples of audio, at 16 kHz, in a token.
        **records: Where the data is, and how to read it.
    """

    new_targets: TargetCodec = Classes()

    def __init__(
        self, *, max_length: int | None = None, size: int = 32, patch: int = 4, stride: int = 160, **records: Any
    ) -> None:
        super().__init__(**records)
        check_positive(max_length=max_length, size=size, patch=patch, stride=stride)
        check_divides("patch", patch, "size", size)
        if (max_length or 0) > MAX_LENGTH:
            raise InputError(f"max_length can be at most {MAX_LENGTH:,}.")
        self.input_options = replace(self.input_options, max_length=max_length, size=size, patch=patch, stride=stride)

    def inspect_data(self) -> Findings:
        lengths = self.labelled.train_lengths
        self.check_words_are_known()
        epochs = np.clip(EPOCHS * math.sqrt(AT_TOKENS / int(lengths.sum())), MIN_EPOCHS, MAX_EPOCHS)
        epochs, validations = FINE_TUNING if self.prior.is_pretrained else (epochs, VALIDATIONS)
        every = math.ceil(max(epochs * len(lengths) / BATCH_SIZE, MIN_STEPS) / validations)
        trainer = {"max_steps": validations * every, "eval_every": every, "batch_size": BATCH_SIZE}
        return Findings(self.usual_length(), trainer=trainer)


@register_task("regress")
class Regress(Classify):
    """Predict one number or several from your own sequences, series or texts."""

    new_targets = Numbers()

    def new_schema(self) -> Schema:
        if self.sources[0].media:
            raise InputError("Folders name classes. For a regression on files, put them in a Parquet table.")
        return super().new_schema()
