"""What the benchmarks share: the work, its check, and the facts that stand beside a figure."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from zoo.profiling import processor_name


def both_passes(forward: Callable[[], Tensor], leaves: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    y = forward()
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """On a CPU, the heap that one measurement leaves behind decides the page faults of the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def check_close(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float(((got.double() - expected).norm() / expected.double().norm()).detach())
    if not error < tolerance:
        raise RuntimeError(f"{name} is off by {error:.1e}, so its time means nothing.")


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def machine(*packages: str) -> dict[str, object]:
    return {
        "cpu": processor_name(),
        **({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}),
        "threads": torch.get_num_threads(),
        "allocator": "keeps its memory" if "MALLOC_TRIM_THRESHOLD_" in os.environ else "default",
        "versions": {
            name: found.version for name in ("torch", *packages) for found in metadata.distributions(name=name)
        },
    }
