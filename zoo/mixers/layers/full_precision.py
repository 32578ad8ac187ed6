"""Keep the weights that set frequencies in float32 when a model is cast to half precision."""

from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn

HALF = (torch.float16, torch.bfloat16)


class FullPrecision(nn.Module):
    """This module's `_full_precision_parameters` follow `.to()` to any device, but not to half precision."""

    def _full_precision_parameters(self) -> Iterable[nn.Parameter]:
        return self.parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [tensor for weight in self._full_precision_parameters() for tensor in (weight, weight.grad)]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype in HALF and tensor.dtype not in HALF and any(tensor is own for own in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)


def full_precision_dtype() -> torch.dtype:
    """Return torch's default dtype, or float32 if the default is narrower."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)
