"""One run across the processes of `torchrun` or `accelerate launch`. With one process, nothing here acts."""

import os

import torch
from accelerate import Accelerator

from zoo.tasks.base import Examples
from zoo.utils.errors import InputError


def is_main_process() -> bool:
    return _processes() == 1 or os.environ.get("RANK", "0") == "0"


def refuse_several_processes(what: str, instead: str = "runs its jobs side by side with hydra/launcher=joblib") -> None:
    if _processes() > 1:
        raise InputError(f"{what} {instead}, and not under torchrun.")


def shard_for_rank(examples: Examples, accelerator: Accelerator) -> Examples:
    """Each example goes to exactly one process. Shares differ by one at most, and may be empty."""
    inputs, targets = (t.tensor_split(accelerator.num_processes)[accelerator.process_index] for t in examples)
    return inputs, targets


def all_reduce_sum(numbers: list[float], accelerator: Accelerator) -> list[float]:
    if accelerator.num_processes == 1:
        return numbers
    return accelerator.reduce(torch.tensor(numbers, dtype=torch.float64, device=accelerator.device), "sum").tolist()


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))
