"""ESS by the Jacobian: its error against the dense result, the time of an audit, and how time grows with length."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ess
import zoo
from benchmarks.common import machine
from ess.auditing.capture import first_output
from ess.operators.base import Direction
from ess.spectra.exact import entropy_count
from zoo.utils.profiling import median_ms

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
DIM, UNITS, LENGTH = 16, 12, 64
SHORT = 128  # the length that is timed, beside ten times as much


def dense_ess(function: Callable[[Tensor], Any], x: Tensor, cut: int, direction: Direction = "forward") -> float:
    """Return the ESS for one input, (L, D), from a backward pass for every entry of the output and one SVD."""
    width = first_output(function(x[None])).shape[2]
    copies = x.repeat(len(x) * width, 1, 1).requires_grad_()
    y = first_output(function(copies))
    jacobian = torch.autograd.grad(y, copies, torch.eye(len(y), dtype=y.dtype).view_as(y))[0].unflatten(0, (-1, width))
    block = jacobian[cut:, :, :cut] if direction == "forward" else jacobian[:cut, :, cut:]
    return entropy_count(torch.linalg.svdvals(block.flatten(2).flatten(0, 1).double())).item()


def layer_named(name: str, **options: Any) -> nn.Module:
    if name in ("gru", "lstm"):
        return (nn.GRU if name == "gru" else nn.LSTM)(DIM, UNITS, batch_first=True).requires_grad_(False)
    return zoo.create_mixer(name, dim=DIM, seq_len=LENGTH, **options).requires_grad_(False)


def errors() -> dict[str, Any]:
    """Compare the estimate with the dense result at the middle cut of untrained layers."""
    rows = {}
    for name in ("gru", "lstm", *MIXERS):
        layer, x = layer_named(name), torch.randn(1, LENGTH, DIM)
        found, stated = (float(value) for value in ess.jacobian_ess(layer, x, return_error=True))
        dense = dense_ess(layer, x[0], LENGTH // 2)
        rows[name] = {
            "dense": round(dense, 3),
            "error": round(abs(found / dense - 1), 5),
            "stated_error": round(stated / found, 5),
        }
    return rows


def growth() -> dict[str, Any]:
    """Time one cut of a recurrence at two lengths."""
    rows = {}
    for name, layer in {"gru": layer_named("gru"), "gla": layer_named("gla", heads=2, state_size=3)}.items():
        calls = {str(n): partial(ess.jacobian_ess, layer, torch.randn(1, n, DIM)) for n in (SHORT, 10 * SHORT)}
        short, long = median_ms(calls, rounds=3, warm_up=0).values()
        rows[name] = {"ms": round(short), "ms_at_ten_times_the_length": round(long), "growth": round(long / short, 2)}
    return rows


def audit(run: Path | None = None) -> dict[str, Any]:
    """Time the whole command on a default recall run, which is trained first unless it is given."""
    with tempfile.TemporaryDirectory() as folder:
        run = run or zoo.train(out=Path(folder, "run"), trainer={"quiet": True}).path
        ess.jacobian_ess(zoo.load(run).backbone.blocks[0].mixer, torch.randn(1, 130, 64), error=0.9)  # compiles kernels
        command = [sys.executable, "-m", "zoo", "audit", str(run), "method=jacobian", f"out={folder}"]
        start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, capture_output=True)
        seconds, cpu = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        report = ess.Report.load(Path(folder, "ess.json"))
    stated = max(one.estimation_error() for one in report.jacobians)
    return {"seconds": round(seconds, 1), "cpu_seconds": round(cpu, 1), "stated_error": round(stated, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--run", type=Path, help="a finished `zoo train` with no options, which saves training one")
    parser.add_argument("--only", choices=["errors", "growth", "audit"], help="measure this part alone")
    arguments = parser.parse_args()
    figures = {}
    for name, measure in {"errors": errors, "growth": growth, "audit": partial(audit, arguments.run)}.items():
        if arguments.only in (None, name):
            torch.manual_seed(0)
            figures[name] = measure()
            print(name, figures[name], flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps({"format": 1, **machine(), **figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
