"""Whether Triton's kernels can run here."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import metadata

import torch

MIN_TRITON = (3, 6)
MIN_CAPABILITY = (8, 0)


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def device_type(device: torch.device) -> str:
    return "cuda" if is_cuda(device) else device.type


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current: Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def triton_version() -> str | None:
    names = ("triton", "pytorch-triton")  # some builds of torch bring it under the second
    return next((package.version for name in names for package in metadata.distributions(name=name)), None)


def why_unavailable(device: torch.device) -> str | None:
    version = triton_version()
    if version is None:
        return "Triton is not installed; it comes with torch's CUDA builds"
    if tuple(map(int, version.split(".")[:2])) < MIN_TRITON:
        return f"it needs Triton {MIN_TRITON[0]}.{MIN_TRITON[1]} or later, not {version}"
    if is_interpreted():
        return None
    if device.type != "cuda" or torch.version.hip:
        has_one = torch.cuda.is_available() and not torch.version.hip
        return "it needs an NVIDIA GPU, and " + ("the tensors are not on one" if has_one else "there is none")
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return f"it needs compute capability 8.0 or later, which the {torch.cuda.get_device_name(device)} lacks"
    return None
