"""`fft_conv` beside torch-fftconv and autograd through `rfft`, and Mamba beside mambapy, on a CPU."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from mambapy.mamba import MambaBlock, MambaConfig
from torch import Tensor

from benchmarks.timing import check_close, machine, median_ms
from zoo.mixers import Mamba
from zoo.ops import fft_conv

CONVOLUTION_SHAPES = [(16, 128, 1024), (8, 128, 4096), (4, 64, 16000)]  # (B, D, L)
MAMBA_SHAPES = [(32, 128, 64), (8, 1024, 64)]  # (B, L, D)

Contender = tuple[Callable[[], Tensor], Sequence[Tensor]]  # a forward pass, and what it differentiates


def compare(work: str, shape: Sequence[int], contenders: dict[str, Contender]) -> dict[str, object]:
    dy = torch.randn(*shape)

    def both_passes(name: str) -> tuple[Tensor, Tensor]:
        forward, leaves = contenders[name]
        y = forward()
        return y, torch.autograd.grad(y, leaves, dy)[0]

    for name in contenders:
        for got, expected in zip(both_passes(name), both_passes("zoo"), strict=True):
            check_close(name, got, expected, 1e-4)
    with torch.no_grad():
        forward_ms = median_ms({name: forward for name, (forward, _) in contenders.items()})
    total_ms = median_ms({name: partial(both_passes, name) for name in contenders})
    ratios = {name: round(ms / total_ms["zoo"], 2) for name, ms in total_ms.items() if name != "zoo"}
    print(f"{work:22} {tuple(shape)!s:16} {total_ms['zoo']:7.1f} ms; times as fast as {ratios}")
    return {"work": work, "shape": shape, "forward_ms": forward_ms, "forward_backward_ms": total_ms, "speedup": ratios}


def convolution(shape: Sequence[int], per_sample: bool) -> dict[str, object]:
    u, pre, post = (torch.randn(*shape, requires_grad=True) for _ in range(3))
    kernel = torch.randn(*(shape if per_sample else shape[1:]), requires_grad=True)
    backends = {"zoo": "auto", "torch-fftconv": "torch-fftconv", "autograd": "reference"}
    run = partial(fft_conv, u, kernel, pre_gate=pre, post_gate=post)
    contenders: dict[str, Contender] = {
        name: (partial(run, backend=backend), (u, kernel, pre, post)) for name, backend in backends.items()
    }
    return compare("fft_conv, per sample" if per_sample else "fft_conv, static", shape, contenders)


def mamba(shape: Sequence[int]) -> dict[str, object]:
    ours, peer = Mamba(shape[2]), MambaBlock(MambaConfig(d_model=shape[2], n_layers=1))
    peer.load_state_dict(ours.state_dict())
    x = torch.randn(*shape, requires_grad=True)
    layers = {"zoo": ours, "mambapy": peer}
    return compare("mamba", shape, {name: (partial(f, x), (x, *f.parameters())) for name, f in layers.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    out = parser.parse_args().out
    # A process per row, since the heap that one row leaves behind decides the page faults of the next.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = [pool.submit(convolution, shape, each) for each in (False, True) for shape in CONVOLUTION_SHAPES]
        jobs += [pool.submit(mamba, shape) for shape in MAMBA_SHAPES]
        rows = [job.result() for job in jobs]
    if out:
        report = {"format": 1, "dtype": "float32", **machine("torch-fftconv", "mambapy"), "rows": rows}
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
