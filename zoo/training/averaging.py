"""A moving average of the weights. It is what a run validates, tests and saves.

It smooths out the noise of a high learning rate, so a run can stop at its target before the schedule ends.
"""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, step: int, decay: float) -> None:
    share = max(1 - decay, 10 / (step + 10))  # early on, it reaches back over a tenth of the run
    for old, new in zip(average.parameters(), model.parameters(), strict=True):
        old.lerp_(new, share)
    for buffer, latest in zip(average.buffers(), model.buffers(), strict=True):
        buffer.copy_(latest)
