"""The gated convolution beside its peers and the bandwidth floor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import both_passes, check_close, in_new_process, reason
from zoo.ops import fft_conv, spectral_filter
from zoo.ops.dispatch.choice import why_unavailable
from zoo.profiling import median_ms, peak_mib

CPU_SHAPES = [(32, 64, 128), (16, 128, 1024), (8, 128, 4096), (4, 64, 16000)]  # (B, D, L)
GPU_SHAPES = [(2**26 // 256 // length, 256, length) for length in (256, 1024, 4096, 16_384, 131_072)]
SECONDS_PER_POINT = 12


def rows(device: torch.device) -> Iterator[dict[str, Any]]:
    if device.type == "cpu":
        for weights in ("static", "per sample"):
            yield from (in_new_process(compare, weights, shape, torch.float32, device) for shape in CPU_SHAPES)
    else:
        for weights in ("static", "per sample", "per sample, dct"):
            yield from (compare(weights, shape, torch.bfloat16, device) for shape in GPU_SHAPES)


def compare(weights: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    u, pre, post, dy = (torch.randn(*shape, dtype=dtype, device=device, requires_grad=True) for _ in range(4))
    kernel = torch.randn(*shape[weights == "static" :], dtype=dtype, device=device, requires_grad=True)
    op = partial(spectral_filter if "dct" in weights else fft_conv, u, kernel, pre_gate=pre, post_gate=post)
    forwards, left_out = _contenders(op, "dct" in weights, device)
    steps = {name: partial(both_passes, forward, (u, kernel, pre, post), dy) for name, forward in forwards.items()}
    expected = steps["autograd"]()
    for name in list(steps):
        try:
            for got, wanted in zip(steps[name](), expected, strict=True):
                check_close(name, got, wanted, 1e-4 if dtype == torch.float32 else 2e-2)
        except Exception as error:  # no C++ compiler, no memory or a wrong kernel: the others still count
            left_out[name] = reason(error)
            del steps[name], forwards[name]
    del expected

    # Forward reads three signals and writes one; backward reads four and writes three. Each also moves the weights.
    floors = [_mover(signals * u.nbytes + reads * kernel.nbytes, device) for signals, reads in ((4, 1), (11, 3))]
    ms = median_ms(steps | {"floor": floors[1]}, rounds=25, seconds=SECONDS_PER_POINT)
    row = {"weights": weights, "shape": list(shape), "dtype": str(dtype).removeprefix("torch."), "ms": ms}
    row["saved_mib"] = {name: _saved_mib(forward) for name, forward in forwards.items()}
    row["peak_mib"] = {name: peak_mib(step, device) for name, step in steps.items()}
    row["forward_ms"] = median_ms(forwards | {"floor": floors[0]}, seconds=SECONDS_PER_POINT / 4)
    return row | {"left_out": left_out}


def _contenders(
    op: Callable[..., Tensor], is_dct: bool, device: torch.device
) -> tuple[dict[str, Callable[[], Tensor]], dict[str, str]]:
    torch.compiler.reset()
    obstacles = {
        "triton": device.type == "cuda" and why_unavailable(device),
        "torch-fftconv": "it has no dct" if is_dct else not find_spec("torch_fftconv") and "it is not installed",
    }
    backends = ["torch", *["triton"] * (device.type == "cuda"), "torch-fftconv"]
    forwards: dict[str, Callable[[], Tensor]] = {b: partial(op, backend=b) for b in backends if not obstacles.get(b)}
    forwards["autograd"] = partial(op, backend="reference")
    forwards["compiled autograd"] = torch.compile(lambda: op(backend="reference"), dynamic=False)
    return forwards, {name: obstacle for name, obstacle in obstacles.items() if obstacle}


def _mover(count: int, device: torch.device) -> Callable[[], object]:
    """A copy that reads and writes `count` bytes in all."""
    source, target = torch.ones(2, count // 8, device=device)
    return partial(target.copy_, source)


def _saved_mib(forward: Callable[[], object]) -> float:
    """All that autograd keeps for the backward pass, the inputs included."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    return round(sum(storage.nbytes() for storage in storages.values()) / 2**20, 1)
