"""Find out whether GPU kernels can run on this machine."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import metadata
from typing import Any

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
    """Test whether a CUDA graph is being recorded."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current: Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    """Wait for all work on the device. It raises after a fault on the GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def shared_memory_bytes(device: torch.device) -> int | None:
    """Return the most shared memory that one block of a kernel can have. The interpreter has no limit."""
    if device.type != "cuda":
        return None
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the field
    return properties.shared_memory_per_block_optin


@cache
def package_version(name: str) -> str | None:
    return next((package.version for package in metadata.distributions(name=name)), None)


def triton_version() -> str | None:
    return package_version("triton") or package_version("pytorch-triton")  # some builds of torch bring the second


@cache
def release_of(version: str) -> tuple[int, ...]:
    """Return the numbers by which versions compare, as (3, 6, 0) for "3.6.0+git9844da95"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def why_unavailable(device: torch.device) -> str | None:
    """Say why Triton's kernels cannot run on the device."""
    version = triton_version()
    if version is None:
        return "Triton is not installed; it comes with torch's CUDA builds"
    if release_of(version) < MIN_TRITON:
        return f"it needs Triton {MIN_TRITON[0]}.{MIN_TRITON[1]} or later, not {version}"
    return None if is_interpreted() else why_no_gpu(device)


def why_no_gpu(device: torch.device) -> str | None:
    """Say why the device is not a GPU that the kernels support."""
    if device.type != "cuda" or torch.version.hip:
        has_one = torch.cuda.is_available() and not torch.version.hip
        return "it needs an NVIDIA GPU, and " + ("the tensors are not on one" if has_one else "there is none")
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return f"it needs compute capability 8.0 or later, which the {torch.cuda.get_device_name(device)} lacks"
    return None
