"""The device, the precision and the processes, through accelerate."""

import os

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState

from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError


def world_size() -> int:
    """The number of processes that `torchrun` or `accelerate launch` started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_process() -> bool:
    return world_size() == 1 or os.environ.get("RANK", "0") == "0"


def start_accelerator(options: TrainerOptions, *, has_users_code: bool = False) -> Accelerator:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present["mps"] &= world_size() == 1 or options.device == "mps"  # it has no process group
    device = next(name for name in present if present[name]) if options.device == "auto" else options.device
    if not present[device]:
        raise InputError(f"trainer.device={device}, but torch finds no such device. Leave it out to use the best one.")
    precision = options.precision
    if precision == "auto":
        precision = "bf16" if device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if precision == "fp16" and device == "cpu":
        raise InputError("trainer.precision=fp16 needs a GPU. On a CPU, use bf16 or fp32.")
    # accelerate keeps one state per process, and would refuse a second run with other settings.
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        cpu=device == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_users_code)],
    )
    if accelerator.num_processes != world_size():
        raise InputError(f"On {device}, each process would train alone. Use trainer.device=cpu.")
    return accelerator
