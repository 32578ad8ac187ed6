"""Whole layers, forward plus backward, at a fixed number of tokens where the length allows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import zoo
from benchmarks.common import both_passes, reason
from zoo.ops.dispatch.choice import why_unavailable
from zoo.profiling import median_ms, peak_mib

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
LENGTHS = [2**power for power in range(7, 18)]
WIDTH_AND_TOKENS = {"cpu": (64, 2**13), "cuda": (256, 2**17)}
SECONDS_PER_POINT = 6
LONGEST_STEP_SECONDS = 4


def rows(device: torch.device) -> Iterator[dict[str, Any]]:
    """Each mixer has its defaults, so attention is causal, at half the work of reading both ways as Orchid does."""
    width, tokens = WIDTH_AND_TOKENS[device.type]
    makers = {name: partial(zoo.create_mixer, name) for name in MIXERS}
    if device.type == "cuda" and not why_unavailable(device):
        makers["orchid, triton"] = partial(zoo.create_mixer, "orchid", backend="triton")
    left_out: dict[str, str] = {}
    for length in LENGTHS:
        x = torch.randn(max(tokens // length, 1), length, width, device=device, requires_grad=True)
        steps, peaks = {}, {}
        for label, make in makers.items():
            if label not in left_out:
                try:
                    step = _step(make(dim=width, seq_len=length).to(device), x)
                    if device.type == "cuda":
                        step()  # the first call's peak would count autotuning buffers and library workspaces
                    steps[label], peaks[label] = step, peak_mib(step, device)
                except torch.OutOfMemoryError:
                    left_out[label] = "out of memory"
                except Exception as error:  # a kernel that does not build or launch: the others still count
                    left_out[label] = reason(error)
        ms = median_ms(steps, warm_up=0, seconds=SECONDS_PER_POINT)  # measuring the memory has warmed them up
        yield {"shape": list(x.shape), "ms": ms, "peak_mib": peaks, "left_out": dict(left_out)}
        growth = 2 if length >= tokens else 1
        for label in ms:
            if ms[label] * growth * (2 if label == "attention" else 1) > 1000 * LONGEST_STEP_SECONDS:
                left_out[label] = f"a step would take over {LONGEST_STEP_SECONDS} s"


def _step(layer: torch.nn.Module, x: Tensor) -> Callable[[], object]:
    def forward() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            return layer(x)

    dy = torch.randn_like(x, dtype=torch.bfloat16 if x.is_cuda else x.dtype)
    return partial(both_passes, forward, (x, *layer.parameters()), dy)


def overtakes_at(found: list[dict[str, Any]], mixer: str = "orchid") -> int | None:
    """The length from which the mixer is faster than attention wherever both were timed."""
    first = None
    for row in found:
        if mixer in row["ms"] and "attention" in row["ms"]:
            first = (first or row["shape"][1]) if row["ms"][mixer] < row["ms"]["attention"] else None
    return first
