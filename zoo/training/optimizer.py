"""Build the optimizer, and compute its learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo.models.weight_decay import parameter_groups
from zoo.settings.schema import TrainerOptions
from zoo.training.muon import Muon, hidden_matrices


def build_optimizer(
    model: nn.Module, options: TrainerOptions, lr_scale: Callable[[str, Tensor], float] = lambda name, weight: 1
) -> tuple[torch.optim.AdamW, Tensor]:
    """Build the optimizer, and return each of its groups' factor on the learning rate, on the model's device."""
    scales = {id(weight): lr_scale(name, weight) for name, weight in model.named_parameters()}
    groups, factors = [], []
    for factor in dict.fromkeys(scales.values()):
        for group in parameter_groups(model, options.weight_decay):
            groups.append(group | {"params": [weight for weight in group["params"] if scales[id(weight)] == factor]})
            factors.append(factor)
    device = next(model.parameters()).device
    is_real = not any(parameter.is_complex() for parameter in model.parameters())
    lr = torch.tensor(options.lr, dtype=torch.float32, device=device)
    adamw: dict[str, Any] = {"lr": lr, "betas": (0.9, 0.98), "fused": is_real, "capturable": lr.is_cuda}
    if options.optimizer == "muon":
        decaying = parameter_groups(model, options.weight_decay)[0]["params"]
        return Muon(groups, hidden_matrices(model, decaying), **adamw), lr.new_tensor(factors)
    return torch.optim.AdamW(groups, **adamw), lr.new_tensor(factors)


def load_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any], lr: Tensor) -> None:
    """Load a checkpoint's moments, which may come from another device, and keep the optimizer bound to `lr`."""
    groups = [group | {"capturable": lr.is_cuda} for group in stored["param_groups"]]
    optimizer.load_state_dict(stored | {"param_groups": groups})
    bind_lr(optimizer, lr)


def bind_lr(optimizer: torch.optim.Optimizer, lr: Tensor) -> None:
    """Make each group read its entry of `lr`. Loading a state, as `accelerate` does too, leaves it with a copy."""
    for group, own in zip(optimizer.param_groups, lr, strict=True):
        group["lr"] = own


def warmup_steps(options: TrainerOptions) -> int:
    """Return the length of the warm-up. A cosine schedule caps it at a tenth of the run."""
    if options.schedule == "constant":
        return options.warmup_steps
    return min(options.warmup_steps, options.max_steps // 10)


def learning_rate(step: int, options: TrainerOptions) -> float:
    """Return the learning rate at `step`: a linear warm-up, and then a constant or a cosine down to 0."""
    warmup = warmup_steps(options)
    if options.schedule == "constant":
        return options.lr * min((step + 1) / max(warmup, 1), 1)
    if step < warmup:
        return options.lr * (step + 1) / warmup
    return options.lr * (1 + math.cos(math.pi * (step - warmup) / (options.max_steps - warmup))) / 2
