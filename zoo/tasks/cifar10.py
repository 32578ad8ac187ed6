"""CIFAR-10 (Krizhevsky, 2009) as a sequence of patches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.data import holdout
from zoo.data.decode import IMAGE_ENDINGS, decode_image
from zoo.data.store import Store
from zoo.models.encoders import PatchEncoder
from zoo.tasks.base import register_task
from zoo.tasks.classification import FileClassification
from zoo.utils.errors import InputError

SIZE = 32


@register_task("cifar10")
class CIFAR10(FileClassification):
    """Classify CIFAR-10, or your own images, from a sequence of patches.

    Args:
        patch: The side of a patch: 4, 2 or 1 gives 64, 256 or 1,024 tokens.
        flip: Mirror half of the training images.
        shift: Move training images by up to this many pixels.
        **source: `path` and `classes`.
    """

    endings = IMAGE_ENDINGS
    shape, dtype = (3, SIZE, SIZE), np.uint8
    hub = ("uoft-cs/cifar10", "*.parquet", None)

    def __init__(self, *, patch: int = 4, flip: bool = True, shift: int = 2, **source: Any) -> None:
        super().__init__(**source)
        if patch < 1 or SIZE % patch:
            raise InputError(f"patch must divide {SIZE}, as 4, 2 and 1 do; got {patch}.")
        if not 0 <= shift < SIZE:
            raise InputError(f"shift must be from 0 to {SIZE - 1} pixels, not {shift}.")
        self.patch, self.flip, self.shift = patch, flip, shift
        self.seq_len = (SIZE // patch) ** 2

    def decode(self, content: bytes, name: str) -> np.ndarray:
        return decode_image(content, name, SIZE)

    def hold_out(self, store: Store, rows: list[int], missing: Sequence[str]) -> list[str]:
        return holdout.by_class(store.column("digest", rows), store.column("label", rows), missing)

    def encoder(self, dim: int) -> nn.Module:
        return PatchEncoder(dim, SIZE, self.patch)

    def augment(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        count = len(inputs)
        if self.flip:
            inputs = torch.where(torch.rand(count, 1, 1, 1, generator=generator) < 0.5, inputs.flip(-1), inputs)
        crops = F.pad(inputs, [self.shift] * 4, mode="reflect").unfold(2, SIZE, 1).unfold(3, SIZE, 1)
        top, left = torch.randint(2 * self.shift + 1, (2, count), generator=generator)
        return crops[torch.arange(count), :, top, left]
