"""Interleaved timing, and the facts that stand beside a figure."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import torch


def median_ms(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 15, warm_up: int = 2
) -> dict[str, float]:
    """Contenders take turns, so that a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: round(1000 * statistics.median(taken[warm_up:]), 2) for name, taken in times.items()}


def check_close(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float(((got - expected).norm() / expected.norm()).detach())
    if not error < tolerance:
        raise RuntimeError(f"{name} is off by {error:.1e}, so its time means nothing.")


def machine(*packages: str) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "threads": torch.get_num_threads(),
        "allocator": "keeps its memory" if "MALLOC_TRIM_THRESHOLD_" in os.environ else "default",
        "versions": {package: version(package) for package in ("torch", *packages)},
    }
