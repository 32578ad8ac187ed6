"""Keep an exponential moving average (EMA) of the weights. The EMA is what a run validates, tests and saves.

It smooths out the noise of a high learning rate, so a run can stop at its target before the schedule ends.
"""

import torch
from torch import Tensor, nn


def ema_weight(step: int, decay: float) -> float:
    """Return the share of the newest weights. Early on, the average reaches back over a tenth of the run."""
    return max(1 - decay, 10 / (step + 10))


class Ema:
    """An Ema moves the weights of `ema_model` towards those of `model`.

    It pairs the weights once, because pairing them at every update would slow a short step.
    """

    def __init__(self, ema_model: nn.Module, model: nn.Module) -> None:
        averaged, modules = dict(ema_model.named_parameters()), dict(ema_model.named_modules())
        self.weights = [(averaged[name], weight) for name, weight in model.named_parameters()]
        self.modules = [(modules[name], module) for name, module in model.named_modules()]

    @torch.no_grad()
    def update(self, weight: Tensor) -> None:
        averages, trained = zip(*(pair for pair in self.weights if pair[1].requires_grad), strict=True)
        changes = torch._foreach_sub(trained, averages)  # `_foreach_lerp_` would read the weight on the host
        torch._foreach_mul_(changes, weight)
        torch._foreach_add_(averages, changes)
        for ema_module, module in self.modules:
            for name, buffer in module._buffers.items():
                average = ema_module._buffers.get(name)
                # A buffer that is missing or has another shape is a cache that forward fills.
                if buffer is not None and average is not None and average.shape == buffer.shape:
                    average.copy_(buffer)
