"""Manage the process's memory: refuse work that cannot fit, and keep freed memory for reuse."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from zoo.utils.errors import TooLargeError

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
USABLE_SHARE = 0.9  # of the free memory, under `memory_limit`
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_SETTING, LARGEST_OLD_MMAP_THRESHOLD = 2**31 - 1, 2**25  # the second for glibc 2.34 and older


def available_bytes(device: torch.device | None = None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min([psutil.virtual_memory().available, *_cgroup_limits()])  # psutil sees the host's memory


def _cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and of all above it.

    A container's limit is at the root, and Slurm's is nested.
    """
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        if not controllers:
            files += [CGROUP_ROOT / folder / "memory.max" for folder in (own, *own.parents)]
        elif "memory" in controllers.split(","):  # version 1
            files += [CGROUP_ROOT / "memory" / folder / "memory.limit_in_bytes" for folder in (own, *own.parents)]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit.isdigit()]


def check_fits(what: str, size: float, fix: str, device: torch.device | None = None) -> None:
    free = available_bytes(device)
    if size > free:
        raise TooLargeError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {fix}"
        )


@contextmanager
def memory_limit() -> Iterator[None]:
    """Make an allocation beyond the free memory raise an error. Linux would grant it, and then kill the process."""
    if sys.platform != "linux":
        yield
        return
    import resource  # Windows has none

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = psutil.Process().memory_info()
    most = used.data + int(USABLE_SHARE * min([available_bytes(), *(limit - used.rss for limit in _cgroup_limits())]))
    if before[0] == resource.RLIM_INFINITY or most < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which costs page faults in every step.

    It changes the whole process, so call it only in a process that zoo owns.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Either setting stops the mmap threshold from adapting, so the trim threshold alone would slow a step down.
    if mallopt(M_MMAP_THRESHOLD, LARGEST_SETTING) or mallopt(M_MMAP_THRESHOLD, LARGEST_OLD_MMAP_THRESHOLD):
        mallopt(M_TRIM_THRESHOLD, LARGEST_SETTING)
