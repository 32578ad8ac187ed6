"""Encode images and audio clips as inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.codecs.base import MAX_LENGTH, Encoded, EncoderOptions, InputCodec
from zoo.data.codecs.decode import BLOCK_FRAMES, open_image, read_audio, scale_image, to_wave
from zoo.data.sources.rows import Media, Row
from zoo.models.encoders import PatchEncoder, WaveEncoder

RATE = 16_000


@dataclass(frozen=True, kw_only=True)
class FileCodec(InputCodec):
    crop: bool = False

    in_memory = "a pathlib.Path or the bytes of a file"

    @property
    def column_kinds(self) -> tuple[str, ...]:
        return ("media",)

    def content_in(self, row: Row, columns: Sequence[str]) -> bytes | None:
        if not isinstance(cell := row[columns[0]], Media | None):
            raise self.wrong_type(row, cell)
        return None if cell is None else cell.read()


@dataclass(frozen=True, kw_only=True)
class Image(FileCodec):
    """An Image codec stores each image as (3, size, size) uint8.

    For images of more than 8 bits, `levels` are the values of black and white.
    """

    size: int
    patch: int
    levels: tuple[float, ...] = (0, 2**16 - 1)

    media = "image"
    in_memory = f"{FileCodec.in_memory}, a PIL image, or a uint8 array (height, width) or (height, width, 3)"

    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        if (content := self.content_in(row, columns)) is None:
            return Encoded(np.empty(0), b"")
        image = open_image(content, row.where, keep_deep=not self.crop)
        as_read = b"".join(band.tobytes() for band in image.split())
        return Encoded(scale_image(image, self.size, crop=self.crop), as_read)

    def length(self, array: np.ndarray) -> int:
        return (self.size // self.patch) ** 2 if array.size else 0

    def collate(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, None]:
        return torch.from_numpy(np.stack([self.scaled(array) for array in arrays])), None

    def unpack(self, content: np.ndarray) -> np.ndarray:
        is_deep = len(content) > 3 * self.size**2
        return content.view(np.float32 if is_deep else np.uint8).reshape(3, self.size, self.size)

    def fit(self, arrays: Iterable[np.ndarray]) -> Self:
        ranges = np.array([(array.min(), array.max()) for array in arrays if array.dtype != np.uint8])
        if len(ranges) and ranges.max() > min(ranges.min(), 0):
            return replace(self, levels=(float(min(ranges.min(), 0)), float(ranges.max())))
        return self

    def scaled(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8:
            return array
        black, white = self.levels
        return ((array - black) / (white - black) * 255).round().clip(0, 255).astype(np.uint8)

    def encoder(self, dim: int, options: EncoderOptions) -> nn.Module:
        return PatchEncoder(dim, self.size, self.patch)

    def describe(self) -> str:
        return f"an image, scaled to {self.size} × {self.size}"

    def draw(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        return torch.randint(256, (batch, 3, self.size, self.size), generator=generator, dtype=torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Audio(FileCodec):
    """An Audio codec stores each clip as int16 at 16 kHz, padded to at least `min_samples`."""

    stride: int = 160
    min_samples: int = 0

    media = "audio"

    def read(self, row: Row, columns: Sequence[str]) -> Encoded:
        if (content := self.content_in(row, columns)) is None:
            return Encoded(np.empty(0), b"")
        max_seconds = math.inf if self.crop else min(self.max_length or MAX_LENGTH, MAX_LENGTH) * self.stride / RATE
        channels, rate = read_audio(content, row.where, max_seconds, allow_cut=self.crop)
        wave = to_wave(channels, rate, RATE, crop=self.crop)
        samples = max(len(wave), self.min_samples, 1)
        if not self.crop:  # in whole tokens, so that a batch's padding changes none
            samples += -samples % self.stride
        first_block = channels[:BLOCK_FRAMES].mean(1)  # which is read under any `max_length`
        return Encoded(np.pad(wave, (0, samples - len(wave))), first_block.tobytes())

    def unpack(self, content: np.ndarray) -> np.ndarray:
        return content.view(np.int16)

    def encoder(self, dim: int, options: EncoderOptions) -> nn.Module:
        return WaveEncoder(dim, self.stride, RATE)

    def describe(self) -> str:
        return f"audio, at {RATE / self.stride:,.0f} tokens a second"

    def draw(self, batch: int, length: int, generator: torch.Generator) -> Tensor:
        return torch.randint(-(2**12), 2**12, (batch, length * self.stride), generator=generator, dtype=torch.int16)
