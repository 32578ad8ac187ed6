"""One case of `zoo tune`: is the fused kernel right, and is it faster than cuFFT?"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.ops.dispatch.table import Case
from zoo.ops.fftconv.backends import gated_filter
from zoo.ops.fftconv.registered import transform_op
from zoo.ops.precision import upcast
from zoo.profiling import median_ms

POINTS = 2**23  # in a trial's input: enough to fill a GPU, and little beside its memory
BATCH = 8
SECONDS = 0.5
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}  # relative, beside float64


def trial(case: Case, device: torch.device, points: int = POINTS, batch: int = BATCH) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = _inputs(case, device, batch, max(points // (batch * case.length), 1))
    dy = torch.randn_like(_apply(case, inputs, "torch"))
    variants = [inputs, inputs[:2]] if case.form == "static" else [inputs]  # residual branches have no gates
    error = float(torch.stack([_error(case, tensors, dy) for tensors in variants]).max())
    if not error < TOLERANCES[case.dtype]:
        return {"backend": "torch", "failure": f"off by {error:.1e}"}
    ms = median_ms(
        {name: partial(_both_passes, case, inputs, dy, name) for name in ("torch", "triton")}, seconds=SECONDS
    )
    return {"backend": min(ms, key=ms.__getitem__), "error": error, "ms": ms, "shape": list(inputs[0].shape)}


def _inputs(case: Case, device: torch.device, batch: int, width: int) -> list[Tensor]:
    """Transposed views of (B, L, D), as the mixers pass them, with weights in float32."""
    u, pre, post = (torch.randn(batch, case.length, width, dtype=case.dtype, device=device).mT for _ in range(3))
    if case.form == "bare":
        return [u]
    taps = {"dft": case.length // 2 + 1, "bidirectional": 2 * case.length - 1}.get(case.kind, case.length)
    dtype = torch.complex64 if case.kind == "dft" else torch.float32
    weights = torch.randn(batch if case.form == "per-sample" else 1, width, taps, dtype=dtype, device=device)
    return [u, weights if case.kind in ("dct", "dft") else weights / taps**0.5, pre, post]


def _apply(case: Case, inputs: Sequence[Tensor], backend: str) -> Tensor:
    if case.form == "bare":
        return transform_op(inputs[0], case.kind, case.length, False, backend)
    u, weights, *gates = inputs
    pre, post = gates or (None, None)
    return gated_filter(u, weights, pre, post, case.kind, backend)


def _both_passes(case: Case, inputs: Sequence[Tensor], dy: Tensor, backend: str) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = _apply(case, leaves, backend)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def _error(case: Case, inputs: Sequence[Tensor], dy: Tensor) -> Tensor:
    """The worst of the output and the gradients."""
    *exact_inputs, exact_dy = (upcast(tensor, torch.float64) for tensor in (*inputs, dy))
    pairs = zip(
        _both_passes(case, inputs, dy, "triton"), _both_passes(case, exact_inputs, exact_dy, "reference"), strict=True
    )
    return torch.stack([(got - expected).norm() / expected.norm() for got, expected in pairs]).max()
