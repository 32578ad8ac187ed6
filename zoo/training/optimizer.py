"""AdamW and its schedule."""

import math

import torch
from torch import nn

from zoo.training.config import TrainerOptions


def build_optimizer(model: nn.Module, options: TrainerOptions) -> torch.optim.AdamW:
    """Biases, norms and whatever a module names in `no_weight_decay()` take no decay."""
    exempt = set()
    for module in model.modules():
        names: set[str] = getattr(module, "no_weight_decay", set)()
        exempt |= {id(parameter) for name, parameter in module.named_parameters() if name in names}
    decayed: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for parameter in model.parameters():
        decayed[parameter.ndim >= 2 and id(parameter) not in exempt].append(parameter)
    groups = [{"params": group, "weight_decay": options.weight_decay * decays} for decays, group in decayed.items()]
    is_real = not any(parameter.is_complex() for parameter in model.parameters())
    return torch.optim.AdamW(groups, lr=options.lr, betas=(0.9, 0.98), fused=is_real)


def learning_rate(step: int, options: TrainerOptions) -> float:
    """A linear warm-up, over at most a tenth of the run, then a cosine down to 0."""
    warmup = min(options.warmup_steps, options.max_steps // 10)
    if step < warmup:
        return options.lr * (step + 1) / warmup
    return options.lr * (1 + math.cos(math.pi * (step - warmup) / (options.max_steps - warmup))) / 2
