"""The gated convolution beside its peers and the bandwidth floor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import Setup, in_new_process, mover
from zoo.ops import fft_conv, spectral_filter
from zoo.utils.errors import first_line
from zoo.utils.profiling import both_passes, check_close, median_ms, peak_mib

SHAPES = {  # (B, D, L)
    "cpu": [(32, 64, 128), (16, 128, 1000), (8, 128, 4096), (4, 64, 16000)],
    "gpu": [(2**17 // length, 768, length) for length in (256, 1024, 4096, 16_384, 131_072)],
    "dry": [(2, 8, 16)],
}
# "(B, L, D)" marks transposed views, as the mixers pass them.
CPU_WEIGHTS = ("static", "per sample", "static, (B, L, D)", "per sample, (B, L, D)")
GPU_WEIGHTS = ("static", "per sample, dct", "static, (B, L, D)", "per sample, dct, (B, L, D)")


def rows(setup: Setup) -> Iterator[dict[str, Any]]:
    if setup.name == "cpu":
        for weights in CPU_WEIGHTS:
            yield from (in_new_process(compare, weights, shape, setup) for shape in SHAPES["cpu"])
    else:
        yield from (compare(weights, shape, setup) for shape in SHAPES[setup.name] for weights in GPU_WEIGHTS)


def compiling_jobs(setup: Setup) -> list[Callable[[], object]]:
    return [partial(_call, weights, shape, setup) for shape in SHAPES[setup.name] for weights in GPU_WEIGHTS]


def _call(weights: str, shape: Sequence[int], setup: Setup) -> None:
    op, leaves, dy = _op(weights, shape, setup)
    both_passes(partial(op, backend="triton"), leaves, dy)


def _op(weights: str, shape: Sequence[int], setup: Setup) -> tuple[Callable[..., Tensor], list[Tensor], Tensor]:
    """The op, which takes only a backend, its inputs, and a gradient for its output."""

    def noise(*size: int) -> Tensor:
        tensor = torch.randn(size, dtype=setup.dtype, device=setup.device)
        return (tensor.mT.contiguous().mT if "(B, L, D)" in weights else tensor).requires_grad_()

    (u, pre, post, dy), kernel = (noise(*shape) for _ in range(4)), noise(*shape["static" in weights :])
    op = partial(spectral_filter if "dct" in weights else fft_conv, u, kernel, pre_gate=pre, post_gate=post)
    return op, [u, kernel, pre, post], dy


def compare(weights: str, shape: Sequence[int], setup: Setup) -> dict[str, Any]:
    (op, (u, kernel, pre, post), dy), dtype, device = _op(weights, shape, setup), setup.dtype, setup.device
    forwards, left_out = _contenders(op, setup), {}
    steps = {name: partial(both_passes, forward, (u, kernel, pre, post), dy) for name, forward in forwards.items()}
    expected = steps["autograd"]()
    for name in list(steps):
        try:
            for got, wanted in zip(steps[name](), expected, strict=True):
                check_close(name, got, wanted, 1e-4 if dtype == torch.float32 else 2e-2)
        except Exception as error:  # no C++ compiler, no memory or a wrong kernel: the others still count
            left_out[name] = first_line(error)
            del steps[name], forwards[name]
    del expected

    # Forward reads three signals and writes one; backward reads four and writes three. Each also moves the weights.
    floors = [mover(signals * u.nbytes + reads * kernel.nbytes, device) for signals, reads in ((4, 1), (11, 3))]
    ms = median_ms(steps | {"floor": floors[1]}, rounds=25, seconds=setup.seconds)
    row = {"weights": weights, "shape": list(shape), "dtype": str(dtype).removeprefix("torch."), "ms": ms}
    row["saved_mib"] = {name: _saved_mib(forward) for name, forward in forwards.items()}
    row["peak_mib"] = {name: peak_mib(step, device) for name, step in steps.items()}
    row["forward_ms"] = median_ms(forwards | {"floor": floors[0]}, seconds=setup.seconds / 4)
    return row | {"left_out": left_out}


def _contenders(op: Callable[..., Tensor], setup: Setup) -> dict[str, Callable[[], Tensor]]:
    forwards: dict[str, Callable[[], Tensor]] = {
        "torch": partial(op, backend="torch"),
        "autograd": partial(op, backend="reference"),
    }
    if setup.name != "cpu":
        return forwards | {"triton": partial(op, backend="triton")}
    torch.compiler.reset()
    forwards["numba"] = partial(op, backend="numba")
    forwards["torch-fftconv"] = partial(op, backend="torch-fftconv")
    forwards["compiled autograd"] = torch.compile(lambda: op(backend="reference"), dynamic=False)
    return forwards


def _saved_mib(forward: Callable[[], object]) -> float:
    """All that autograd keeps for the backward pass, the inputs included."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    return round(sum(storage.nbytes() for storage in storages.values()) / 2**20, 1)
