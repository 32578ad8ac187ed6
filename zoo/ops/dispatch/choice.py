"""Whether a call goes to the fused kernels. `auto` sends only what `zoo tune` found right and faster."""

import os

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.dispatch import table
from zoo.ops.fftconv.rows.plan import plan_for
from zoo.ops.precision import common_dtype, working_dtype

MIN_TRITON = (3, 6)
MIN_CAPABILITY = (8, 0)


def for_filter(backend: str, kind: str, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None) -> bool:
    if backend != "auto":
        return _by_name(backend, u.device)
    if not table.is_cuda(u.device) or working_dtype(u, weights, pre, post) == torch.float64:
        return False
    form = "per-sample" if len(weights) > 1 else "static"
    return table.prefers_fused(u.device, table.Case(kind, form, common_dtype(u, pre, post), u.shape[-1]))


def for_transform(backend: str, kind: str, x: Tensor, length: int) -> bool:
    if working_dtype(x) == torch.float64 or backend not in ("auto", "triton"):
        return False
    if backend == "triton":
        return _by_name(backend, x.device) and plan_for(kind, length, torch.float32) is not None
    return table.is_cuda(x.device) and table.prefers_fused(x.device, table.Case(kind, "bare", torch.float32, length))


def _by_name(backend: str, device: torch.device) -> bool:
    if backend == "triton" and (obstacle := why_unavailable(device)):
        raise InputError(f"The triton backend cannot run: {obstacle}. Use the backend 'auto'.")
    return backend == "triton"


def why_unavailable(device: torch.device) -> str | None:
    version = table.triton_version()
    if version is None:
        return "Triton is not installed; it comes with torch's CUDA builds"
    if tuple(map(int, version.split(".")[:2])) < MIN_TRITON:
        return f"it needs Triton {MIN_TRITON[0]}.{MIN_TRITON[1]} or later, not {version}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.version.hip:
        found = "the tensors are not on one" if torch.cuda.is_available() and not torch.version.hip else "there is none"
        return f"it needs an NVIDIA GPU, and {found}"
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return f"it needs compute capability 8.0 or later, which the {torch.cuda.get_device_name(device)} lacks"
    return None
