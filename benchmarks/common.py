"""What the benchmarks share: their sizes, and the facts that stand beside a figure."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch

from zoo.utils.profiling import processor_name

RECALL_SHAPE = (32, 130, 64)  # of a default step


class Setup(NamedTuple):
    name: str  # "cpu", "gpu", or "dry" for the GPU's contenders at tiny sizes in Triton's interpreter
    device: torch.device
    dtype: torch.dtype
    seconds: float  # for timing one row

    @classmethod
    def named(cls, name: str) -> "Setup":
        device, seconds = torch.device("cuda" if name == "gpu" else "cpu"), {"cpu": 12, "gpu": 0.5, "dry": 0}[name]
        return cls(name, device, torch.float32 if name == "cpu" else torch.bfloat16, seconds)


def set_allocator(is_plain: bool) -> None:
    """As the `zoo` command sets it, for this process and its children, unless it `is_plain`."""
    if not is_plain:
        from zoo.utils.system import LARGEST_SETTING, keep_freed_memory

        keep_freed_memory()
        os.environ.update(dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(LARGEST_SETTING)))


def mover(count: int, device: torch.device) -> Callable[[], object]:
    """A copy that reads and writes `count` bytes in all."""
    source, target = torch.ones(2, count // 8, device=device)
    return partial(target.copy_, source)


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """On a CPU, the heap that one measurement leaves behind decides the page faults of the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def machine(*packages: str) -> dict[str, object]:
    return {
        "cpu": processor_name(),
        **({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}),
        "threads": torch.get_num_threads(),
        "allocator": "zoo's" if "MALLOC_TRIM_THRESHOLD_" in os.environ else "plain",
        "versions": {
            name: found.version for name in ("torch", *packages) for found in metadata.distributions(name=name)
        },
    }
