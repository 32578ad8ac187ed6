"""Run the forward and backward passes of a short convolution on the CPU kernel.

The arguments are those of `reference.fused`.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.cpu.launching import empty, vectors
from zoo.ops.cpu.vectors import LANES
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv
from zoo.ops.norm.cpu_rows import ROWS
from zoo.ops.shortconv import cpu_kernels as kernels

THEN = {"": kernels.PLAIN, "silu": kernels.SILU, "gates": kernels.GATES, "norm": kernels.NORM}
MIN_RUN, MAX_RUN, MAX_STRIP_VECTORS = 24, 72, 1024


def forward(x: Tensor, *inputs: Any, save: bool, with_values: bool = False, **options: Any) -> tuple[Outputs, Inputs]:
    has_gates = options["then"] == "gates"
    names = ["post", "y", "values"][: 2 + with_values] if has_gates else ["y"]
    outputs = {name: empty((*x.shape[:2], x.shape[2] // (3 if has_gates else 1)), x.dtype) for name in names}
    _launch(outputs, None, x, *inputs, **options)
    return tuple(y.to(x.dtype) for y in outputs.values()), ()


def backward(
    grads: Outputs, saved: Inputs, x: Tensor, *inputs: Any, with_values: bool = False, **options: Any
) -> Inputs:
    mask, weight, _, gain, _, add = inputs
    names, dx = ["dpost", "dy", "dvalues"] if options["then"] == "gates" else ["dy"], empty(x.shape, x.dtype)
    totals, taps = _launch(dict(zip(names, grads, strict=False)), dx, x, *inputs, **options).sum(0), weight.shape[2]
    dgain, dshift = (None, None) if gain is None else totals[0, taps + 1 :]
    dadd = (
        None
        if add is None
        else (grads[0] if mask is None else torch.where(mask[..., None], grads[0], 0)).sum(0, dtype=add.dtype)
    )
    return dx, None, totals[:, :taps].mT.reshape(weight.shape), totals[:, taps].flatten(), dgain, dshift, dadd


SHORT_CONV = Passes(forward, backward)


def _launch(
    signals: dict[str, Tensor],
    dx: Tensor | None,
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    add: Tensor | None,
    past: int,
    then: str,
    take_abs: bool = False,
    post_gate: int = 0,
) -> Any:
    """Launch the forward pass. Given `dx`, launch the backward pass, and return the sums of its jobs."""
    (batch, length, channels), taps, streams = x.shape, weight.shape[2], 3 if then == "gates" else 1
    width = channels // streams
    strip = vectors(width) if then == "norm" else streams
    covered = length if dx is None else length + taps - 1 - past  # a job's sums start that much before its run
    run = cdiv(covered, cdiv(covered, min(max(MAX_STRIP_VECTORS // strip, MIN_RUN), MAX_RUN)) * ROWS) * ROWS
    runs, pitch = cdiv(covered, run), run + 2 * taps + LANES + 1
    sums = None if dx is None else empty((batch * runs, streams, taps + (3 if then == "norm" else 1), width))

    def by_stream(signal: Tensor) -> Tensor:
        return signal.view(batch, length, streams, width).transpose(1, 2)

    if mask is not None and mask.shape != (batch, length):
        raise ValueError(f"The mask must be {batch, length}, not {tuple(mask.shape)}.")
    weight = weight.view(streams, width, taps).mT
    weight = weight.contiguous() if batch * runs > 1 else weight  # or each job would transpose it
    tensors = {"x": by_stream(x), "dx": None if dx is None else by_stream(dx), "mask": mask, "sums": sums, **signals}
    tensors |= {"weight": weight, "bias": bias.view(streams, width), "gain": gain, "shift": shift, "add": add}
    options = {"past": past, "then": THEN[then], "take_abs": take_abs, "post_gate": post_gate}
    sizes = {"length": length, "width": width, "taps": taps, "run": run, "runs": runs, "strip": strip, "pitch": pitch}
    kernels.convolve(**tensors, **options, **sizes, jobs=batch * runs, scratch=4 * strip * pitch, work=x.numel())
    return sums
