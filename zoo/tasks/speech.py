"""Speech Commands (Warden, arXiv 1804.03209): one-second clips at 16 kHz."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.data import holdout
from zoo.data.decode import AUDIO_ENDINGS, decode_audio
from zoo.data.store import Store
from zoo.models.encoders import WaveEncoder
from zoo.tasks.base import register_task
from zoo.tasks.classification import FileClassification
from zoo.utils.errors import InputError

RATE = SAMPLES = 16_000
SC10 = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
WORDS_IN_FULL_SET = 30  # in version 0.01; version 0.02 has 35


@register_task("speech")
class Speech(FileClassification):
    """Classify Speech Commands, or your own clips, from strided frames or raw samples.

    Args:
        stride: The samples per token. 1 gives the 16,000 raw samples.
        shift: Move training clips by up to this many samples.
        **source: `path` and `classes`.
    """

    endings = AUDIO_ENDINGS
    shape, dtype = (SAMPLES,), np.int16
    hub = ("google/speech_commands", "v0.02/*.parquet", "a751309c0fd613e8a5d30d77900f30e8b42bc2da")

    def __init__(self, *, stride: int = 160, shift: int = 1600, **source: Any) -> None:
        super().__init__(**source)
        if not 1 <= stride <= SAMPLES:
            raise InputError(f"stride must be from 1 (raw samples) to {SAMPLES}, not {stride}.")
        if not 0 <= shift < SAMPLES:
            raise InputError(f"shift must be from 0 to {SAMPLES - 1} samples, not {shift}.")
        self.stride, self.shift = stride, shift
        self.seq_len = SAMPLES // stride

    def decode(self, content: bytes, name: str) -> np.ndarray:
        return decode_audio(content, name, RATE, SAMPLES)

    def default_classes(self, present: list[str]) -> list[str]:
        """The ten commands of the full data set, and every class of any other."""
        return SC10 if len(present) >= WORDS_IN_FULL_SET and set(SC10) <= set(present) else present

    def hold_out(self, store: Store, rows: list[int], missing: Sequence[str]) -> list[str]:
        return holdout.by_speaker(store.column("speaker", rows), missing)

    def encoder(self, dim: int) -> nn.Module:
        return WaveEncoder(dim, self.stride, RATE)

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        starts = torch.randint(2 * self.shift + 1, (len(inputs),), generator=generator)
        return F.pad(inputs, (self.shift, self.shift)).unfold(1, SAMPLES, 1)[torch.arange(len(inputs)), starts]
