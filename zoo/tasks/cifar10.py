"""Classify the images of CIFAR-10 (Krizhevsky, 2009) as sequences of patches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.data.codecs.media import Image
from zoo.models.encoders import PatchEncoder
from zoo.tasks.base import Findings, register_task
from zoo.tasks.media import MediaTask
from zoo.utils.errors import InputError, check_positive

GREY = 128


@register_task("cifar10")
class CIFAR10(MediaTask):
    """Classify CIFAR-10, or your own images, from a sequence of patches.

    Args:
        patch: The side of a patch: 4, 2 or 1 gives 64, 256 or 1,024 tokens.
        flip: Mirror half of the training images. None is on only for the Hub's data.
        shift: Move training images by up to this many pixels. None is 2 for the Hub's data, and else 0.
        size: The side to which images are scaled.
        positions: Add learned positions. Without them, only the mixer can tell where a patch lies.
        stem: Embed the patches with a few small convolutions, and not with one linear map. That learns much sooner.
        cutout: Grey out a square with this side, at a random place in each training image (DeVries and Taylor, 2017).
        **source: `path`, `classes`, `crop` and `ignore`.
    """

    media = ("image",)
    hub_data = ("uoft-cs/cifar10", None)

    def __init__(
        self,
        *,
        patch: int = 4,
        flip: bool | None = None,
        shift: int | None = None,
        size: int = 32,
        positions: bool = True,
        stem: bool = False,
        cutout: int = 0,
        **source: Any,
    ) -> None:
        super().__init__(**source)
        self.flip = self.path is None if flip is None else flip
        self.shift = (2 if self.path is None else 0) if shift is None else shift
        check_positive(size=size)
        if patch < 1 or size % patch:
            raise InputError(f"patch must divide {size}, the side of an image; got {patch}.")
        if stem and (patch == 1 or patch.bit_count() > 1):
            raise InputError(f"With a stem, patch must be 2, 4, 8 or a higher power of two, not {patch}.")
        self.size, self.patch, self.positions, self.stem, self.cutout = size, patch, positions, stem, cutout
        for option, pixels in (("shift", self.shift), ("cutout", cutout)):
            if not 0 <= pixels < size:
                raise InputError(f"{option} must be from 0 to {size - 1} pixels, not {pixels}.")
        self.inputs, self.seq_len = Image(size=size, patch=patch, crop=self.crop), (size // patch) ** 2

    def encoder(self, dim: int) -> nn.Module:
        return PatchEncoder(dim, self.size, self.patch, self.positions, self.stem)

    def inspect_data(self) -> Findings:
        return Findings(self.seq_len, {"crop": self.crop, "flip": self.flip, "shift": self.shift})

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        count = len(inputs)
        if self.flip:
            inputs = torch.where(torch.rand(count, 1, 1, 1, generator=generator) < 0.5, inputs.flip(-1), inputs)
        crops = F.pad(inputs, [self.shift] * 4, mode="reflect").unfold(2, self.size, 1).unfold(3, self.size, 1)
        top, left = torch.randint(2 * self.shift + 1, (2, count), generator=generator)
        images = crops[torch.arange(count), :, top, left]
        if not self.cutout:
            return images
        starts = torch.randint(self.size, (2, count, 1), generator=generator) - self.cutout // 2
        offsets = torch.arange(self.size) - starts
        rows, columns = (offsets >= 0) & (offsets < self.cutout)  # (B, size)
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], GREY)
