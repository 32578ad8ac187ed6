"""Compute a circular convolution as a bidirectional one, in which lag −n is lag L − n."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes


def around_a_circle(linear: Passes) -> Passes:
    """Make the passes of a circular convolution from those of a linear one."""

    def forward(u: Tensor, taps: Tensor, *gates: Tensor | None, kind: str, save: bool) -> tuple[Outputs, Inputs]:
        return linear.forward(u, _unrolled(taps, u.shape[-1]), *gates, kind="bidirectional", save=save)

    def backward(grads: Outputs, saved: Inputs, u: Tensor, taps: Tensor, *gates: Tensor | None, kind: str) -> Inputs:
        length = u.shape[-1]
        du, dtaps, *dgates = linear.backward(grads, saved, u, _unrolled(taps, length), *gates, kind="bidirectional")
        assert dtaps is not None
        rolled = dtaps[..., length - 1 :] + F.pad(dtaps[..., : length - 1], (1, 0))
        return du, rolled[..., : taps.shape[-1]], *dgates

    return Passes(forward, backward, linear.saves)


def _unrolled(taps: Tensor, length: int) -> Tensor:
    circle = F.pad(taps.mT, (0, 0, 0, length - taps.shape[-1]))
    return torch.cat([circle[:, 1:], circle], dim=1).mT
