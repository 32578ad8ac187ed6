"""Keeping freed memory, in a process that is ours to tune."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_SETTING = 2**31 - 1


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step then pays the page faults again."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, LARGEST_SETTING)
