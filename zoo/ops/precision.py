"""Choose dtypes. Activations may have half precision; sums and filters keep at least float32."""

from contextlib import AbstractContextManager, nullcontext
from functools import reduce

import torch
from torch import Tensor


def common_dtype(*tensors: Tensor | None) -> torch.dtype:
    return reduce(torch.promote_types, [tensor.dtype for tensor in tensors if tensor is not None])


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    """Return float64 if any tensor has double precision, and else float32."""
    double = common_dtype(*tensors) in (torch.float64, torch.complex128)
    return torch.float64 if double else torch.float32


def upcast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Cast to a working dtype, or to its complex form."""
    if dtype is None and tensor.dtype == torch.float32:  # the usual case, which decoding meets many times a token
        return tensor
    dtype = dtype or working_dtype(tensor)
    if tensor.is_complex():
        dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
    return tensor.to(dtype)


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Cast as autocast would for a projection."""
    if is_autocast(x.device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def widest_dtype(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPUs, which have no doubles."""
    return torch.float32 if device.type == "mps" else torch.float64
