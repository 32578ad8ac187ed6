"""The process's memory: refusing work that cannot fit, and keeping what was freed."""

import ctypes
import platform
from pathlib import Path

import psutil
import torch

from zoo.utils.errors import TooLargeError

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_SETTING = 2**31 - 1


def available_bytes(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    # In a container, psutil sees the host's memory.
    limits = [Path(name).read_text().strip() for name in CGROUP_LIMITS if Path(name).exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def check_fits(what: str, size: float, fix: str, device: torch.device | None = None) -> None:
    free = available_bytes(device)
    if size > free:
        raise TooLargeError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {fix}"
        )


def keep_freed_memory() -> None:
    """Only for a process that is ours to tune. glibc hands large blocks back, and each step pays the page faults."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, LARGEST_SETTING)
