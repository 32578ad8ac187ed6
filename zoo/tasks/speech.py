"""Classify Speech Commands (Warden, arXiv 1804.03209), whose clips last one second at 16 kHz."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.data.codecs.media import RATE, Audio
from zoo.data.records import Records
from zoo.data.sources.files import NOT_CLASSES
from zoo.data.splitting.holdout import by_speaker, speaker_share
from zoo.data.splitting.splitter import HoldOut
from zoo.models.encoders import BANDS, WaveEncoder
from zoo.tasks.base import Findings, register_task
from zoo.tasks.media import MediaTask
from zoo.utils.errors import InputError, check_positive

SAMPLES = RATE
SC10 = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
WORDS_IN_FULL_SET = 30  # in version 0.01; version 0.02 has 35


@register_task("speech")
class Speech(MediaTask):
    """Classify Speech Commands, or your own clips, from strided frames or raw samples.

    Args:
        stride: The samples per token. 1 gives the 16,000 raw samples.
        shift: Move training clips by up to this many samples. None is 1,600 for the Hub's data, and else 0.
        bands: The frequency bands of a token. With few, a token alone says little of the word.
        stem: Give each token the bands of at least the 8 ms around it. Without it, a token at stride 1 is one sample.
        **source: `path`, `classes`, `crop` and `ignore`.
    """

    media = ("audio",)
    hub_data = ("google/speech_commands/v0.02", "a751309c0fd613e8a5d30d77900f30e8b42bc2da")
    stretches_with_length = True

    def __init__(
        self, *, stride: int = 160, shift: int | None = None, bands: int = BANDS, stem: bool = False, **source: Any
    ) -> None:
        super().__init__(**source)
        self.shift = (1600 if self.path is None else 0) if shift is None else shift
        if not 1 <= stride <= SAMPLES:
            raise InputError(f"stride must be from 1 (raw samples) to {SAMPLES}, not {stride}.")
        if not 0 <= self.shift < SAMPLES:
            raise InputError(f"shift must be from 0 to {SAMPLES - 1} samples, not {shift}.")
        check_positive(bands=bands)
        self.stride, self.bands, self.stem = stride, bands, stem
        self.other_preset = "speech_raw" if stride == 1 else None
        self.inputs, self.seq_len = Audio(stride=stride, crop=self.crop, min_samples=SAMPLES), SAMPLES // stride

    def encoder(self, dim: int) -> nn.Module:
        return WaveEncoder(dim, self.stride, RATE, self.bands, self.stem)

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        starts = torch.randint(2 * self.shift + 1, (len(inputs),), generator=generator)
        shifted = F.pad(inputs, (self.shift, self.shift)).unfold(1, inputs.shape[1], 1)
        return shifted[torch.arange(len(inputs)), starts]

    def inspect_data(self) -> Findings:
        return Findings(self.seq_len, {"crop": self.crop, "shift": self.shift})

    def kept_names(self, present: tuple[str, ...]) -> tuple[str, ...]:
        """Keep, by default, the ten commands of the full data set, and every word of any other."""
        words = tuple(name for name in present if name not in NOT_CLASSES)
        is_full_set = len(words) >= WORDS_IN_FULL_SET and set(SC10) <= set(words)
        return tuple(SC10) if self.classes is None and is_full_set else super().kept_names(words)

    def hold_out_rule(self, records: Records, strata: np.ndarray) -> HoldOut:
        """Hold speakers out by the rule of Speech Commands, if every clip has one."""
        names, codes = records.groups
        if not records.keys.group[records.usable].all():
            return super().hold_out_rule(records, strata)
        shares = np.array([speaker_share(name.decode()) for name in names])[codes]
        return lambda rows, unit, missing: by_speaker(unit, shares[rows], missing)
