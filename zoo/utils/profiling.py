"""The time and the memory that a piece of work takes."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path

import torch

MIN_ROUNDS = 3


def median_ms(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 15, warm_up: int = 2, seconds: float = math.inf
) -> dict[str, float]:
    """Each contender's median time. They take turns, so that a slow spell hits them all. `seconds` cuts that short."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    for done in range(-warm_up, rounds):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, work in contenders.items():
            start = _now()
            work()
            times[name].append(_now() - start)
    return {name: round(1000 * statistics.median(taken[warm_up:]), 3) for name, taken in times.items()}


def peak_mib(work: Callable[[], object], device: torch.device) -> float:
    """The peak memory of tensors on a CPU or a CUDA device, above what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return round((torch.cuda.max_memory_allocated(device) - before) / 2**20, 1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return round(max(accumulate(size for _, size in events), default=0) / 2**20, 1)


def hardware(device: str) -> str:
    threads = torch.get_num_threads()
    names = {"cpu": f"{processor_name()}, {threads} {'thread' if threads == 1 else 'threads'}"}
    name = torch.cuda.get_device_name() if device == "cuda" else names.get(device, device)
    return f"{name}, torch {torch.__version__.partition('+')[0]}"


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
