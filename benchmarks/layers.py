"""Whole layers, forward plus backward, at a fixed number of tokens where the length allows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from benchmarks.common import Setup, both_passes
from zoo.utils.errors import first_line
from zoo.utils.profiling import median_ms, peak_mib

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
LENGTHS = {"cpu": [2**power for power in range(7, 18)], "gpu": [512, 2048, 4096, 16_384], "dry": [16]}
WIDTH_AND_TOKENS = {"cpu": (64, 2**13), "gpu": (768, 2**16), "dry": (64, 32)}
RECALL_SHAPE = (32, 130, 64)  # of a default step
HEAD_WIDTH = 64
LONGEST_STEP_SECONDS = 4


class BareAttention(nn.Module):
    """Two projections around bidirectional SDPA, and nothing else: the fastest layer that Orchid could replace."""

    def __init__(self, dim: int, seq_len: int) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.in_proj(x).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2))
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def rows(setup: Setup) -> Iterator[dict[str, Any]]:
    """Each mixer has its defaults, so `attention` is causal and has rotary positions."""
    makers: dict[str, Callable[..., nn.Module]] = {name: partial(zoo.create_mixer, name) for name in MIXERS}
    makers["bare SDPA"] = BareAttention
    if setup.name != "cpu":
        makers["orchid, torch"] = partial(zoo.create_mixer, "orchid", backend="torch")
        makers["orchid, autograd"] = partial(zoo.create_mixer, "orchid", backend="reference")
    left_out: dict[str, str] = {}
    for length in LENGTHS[setup.name]:
        x, steps, peaks = torch.randn(_shape(length, setup), device=setup.device, requires_grad=True), {}, {}
        for label, make in makers.items():
            if label not in left_out:
                try:
                    step = layer_step(make(dim=x.shape[2], seq_len=length).to(x.device), x, setup)
                    if x.is_cuda:
                        step()  # the first call's peak would count the trials and the libraries' workspaces
                    steps[label], peaks[label] = step, peak_mib(step, x.device)
                except Exception as error:  # no memory, or a kernel that does not launch: the others still count
                    left_out[label] = first_line(error)
        ms = median_ms(steps, warm_up=0, seconds=setup.seconds)  # measuring the memory has warmed them up
        yield {"shape": list(x.shape), "ms": ms, "peak_mib": peaks, "left_out": dict(left_out)}
        growth = 2 if len(x) == 1 else 1
        for label in ms:
            if ms[label] * growth * (2 if label in ("attention", "bare SDPA") else 1) > 1000 * LONGEST_STEP_SECONDS:
                left_out[label] = f"a step would take over {LONGEST_STEP_SECONDS} s"


def layer_step(
    layer: nn.Module, x: Tensor, setup: Setup, call: Callable[[Tensor], Tensor] | None = None
) -> Callable[[], list[Tensor]]:
    def forward() -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=setup.dtype == torch.bfloat16):
            return (call or layer)(x)

    return partial(both_passes, forward, (x, *layer.parameters()), torch.randn_like(x, dtype=setup.dtype))


def compiling_jobs(setup: Setup) -> list[Callable[[], object]]:
    """GLA's kernel is another library's, which may be absent."""
    shapes = [_shape(length, setup) for length in LENGTHS[setup.name]]
    if setup.name == "gpu":
        shapes.append(RECALL_SHAPE)
    return [partial(_call, name, shape, setup) for shape in shapes for name in MIXERS if name != "gla"]


def _call(name: str, shape: tuple[int, int, int], setup: Setup) -> None:
    layer = zoo.create_mixer(name, dim=shape[2], seq_len=shape[1], backend="triton").to(setup.device)
    layer_step(layer, torch.randn(shape, device=setup.device, requires_grad=True), setup)()


def _shape(length: int, setup: Setup) -> tuple[int, int, int]:
    width, tokens = WIDTH_AND_TOKENS[setup.name]
    return max(tokens // length, 1), length, width


def overtakes_at(timed: list[dict[str, Any]], mixer: str = "orchid") -> int | None:
    """The length from which the mixer is faster than bare SDPA wherever both were timed."""
    first = None
    for row in timed:
        if mixer in row["ms"] and "bare SDPA" in row["ms"]:
            first = (first or row["shape"][1]) if row["ms"][mixer] < row["ms"]["bare SDPA"] else None
    return first
