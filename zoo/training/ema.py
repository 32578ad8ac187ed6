"""An exponential moving average (EMA) of the weights. It is what a run validates, tests and saves.

It smooths out the noise of a high learning rate, so a run can stop at its target before the schedule ends.
"""

import torch
from torch import Tensor, nn


def ema_weight(step: int, decay: float) -> float:
    """The share of the newest weights. Early on, the average reaches back over a tenth of the run."""
    return max(1 - decay, 10 / (step + 10))


@torch.no_grad()
def update_ema(ema_model: nn.Module, model: nn.Module, weight: Tensor) -> None:
    averaged = dict(ema_model.named_parameters()) | dict(ema_model.named_buffers())
    trained: dict[str, Tensor] = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    averages = [averaged[name] for name in trained]
    changes = torch._foreach_sub(list(trained.values()), averages)  # `_foreach_lerp_` would read the weight on the host
    torch._foreach_mul_(changes, weight)
    torch._foreach_add_(averages, changes)
    for name, buffer in model.named_buffers():
        if name in averaged and averaged[name].shape == buffer.shape:  # any other is a cache that forward fills
            averaged[name].copy_(buffer)
