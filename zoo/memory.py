"""Refusing work that cannot fit, before it starts."""

from pathlib import Path

import psutil
import torch

from zoo.errors import InputError

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    # In a container, psutil sees the host's memory.
    limits = [Path(name).read_text().strip() for name in CGROUP_LIMITS if Path(name).exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def check_fits(what: str, size: float, fix: str, device: torch.device | None = None) -> None:
    free = available_bytes(device)
    if size > free:
        raise InputError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {fix}"
        )
