"""Measure the time and the memory that a piece of work takes."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

MIN_ROUNDS = 3
WORK_EVENT = "zoo: measured work"


def median_ms(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 15, warm_up: int = 2, seconds: float = math.inf
) -> dict[str, float]:
    """Return each contender's median time in milliseconds.

    The contenders take turns, so that a slow spell hits them all. After `seconds`, no new round starts once
    `MIN_ROUNDS` are done.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    for done in range(-warm_up, rounds):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, work in contenders.items():
            start = now()
            work()
            times[name].append(now() - start)
    return {name: round(1000 * statistics.median(taken[warm_up:]), 3) for name, taken in times.items()}


def peak_mib(work: Callable[[], object], device: torch.device) -> float:
    """Return `peak_bytes` in MiB, to one decimal."""
    return round(peak_bytes(work, device) / 2**20, 1)


def peak_bytes(work: Callable[[], object], device: torch.device, prepare: Callable[[], object] = lambda: None) -> int:
    """Return the peak memory of tensors on a CPU or a CUDA device, above what was allocated before.

    `prepare` runs first. What it keeps counts, and its temporaries do not.
    """
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        prepare()
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        prepare()
        with torch.autograd.profiler.record_function(WORK_EVENT):
            work()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == WORK_EVENT)
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    kept = sum(size for moment, size in changes if moment < start)
    return max(accumulate((size for moment, size in changes if moment >= start), initial=kept))


def both_passes(forward: Callable[[], Tensor], leaves: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    """Return the output and the gradients of the leaves. A leaf that the output does not depend on has None."""
    y = forward()
    return [y.detach(), *torch.autograd.grad(y, leaves, dy, allow_unused=True)]


def check_close(name: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    """Refuse to time a result whose relative error is not below the tolerance."""
    error = float(((got.double() - expected).norm() / expected.double().norm()).detach())
    if not error < tolerance:
        raise RuntimeError(f"{name} is off by {error:.1e}, so its time means nothing.")


def hardware(device: str) -> str:
    threads = torch.get_num_threads()
    names = {"cpu": f"{processor_name()}, {threads} {'thread' if threads == 1 else 'threads'}"}
    name = torch.cuda.get_device_name() if device == "cuda" else names.get(device, device)
    return f"{name}, torch {torch.__version__.partition('+')[0]}"


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())


def now() -> float:
    """Return a time in seconds, after the GPU has finished what is queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
