"""A moving average of the weights. It is what a run validates, tests and saves.

It smooths out the noise of a high learning rate, so a run can stop at its target before the schedule ends.
"""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, step: int, decay: float) -> None:
    share = max(1 - decay, 10 / (step + 10))  # early on, it reaches back over a tenth of the run
    averaged = dict(average.named_parameters()) | dict(average.named_buffers())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            averaged[name].lerp_(parameter, share)
    for name, buffer in model.named_buffers():
        if name in averaged and averaged[name].shape == buffer.shape:  # any other is a cache that forward fills
            averaged[name].copy_(buffer)
