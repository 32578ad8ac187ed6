"""Decide which of a model's parameters get weight decay."""

from typing import Any

from torch import nn


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Split a model's parameters into an optimizer's groups: those that decay, and those that do not.

    Vectors do not decay, nor does what a module names in `no_weight_decay()`, such as poles and implicit filters.

        optimizer = torch.optim.AdamW(parameter_groups(model, weight_decay=0.1), lr=1e-3)
    """
    exempt = set()
    for module in model.modules():
        names: set[str] = getattr(module, "no_weight_decay", set)()
        exempt |= {id(parameter) for name, parameter in module.named_parameters() if name in names}
    decayed: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for parameter in model.parameters():
        decayed[parameter.ndim >= 2 and id(parameter) not in exempt].append(parameter)
    return [{"params": group, "weight_decay": weight_decay if decays else 0.0} for decays, group in decayed.items()]
