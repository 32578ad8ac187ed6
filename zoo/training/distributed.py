"""Share one run across the processes of `torchrun` or `accelerate launch`. With one process, nothing here acts."""

import torch
from accelerate import Accelerator

from zoo.runs.devices import world_size
from zoo.utils.errors import InputError


def refuse_several_processes(what: str, instead: str = "runs its jobs side by side with hydra/launcher=joblib") -> None:
    if world_size() > 1:
        raise InputError(f"{what} {instead}, and not under torchrun.")


def all_reduce_sum(numbers: list[float], accelerator: Accelerator) -> list[float]:
    if accelerator.num_processes == 1:
        return numbers
    return accelerator.reduce(torch.tensor(numbers, dtype=torch.float64, device=accelerator.device), "sum").tolist()
