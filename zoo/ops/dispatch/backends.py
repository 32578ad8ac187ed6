"""Declare the kinds of backend that ops share: torch, Numba on a CPU, and Triton on a GPU."""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Backend, Call, Form

Refusal = Callable[[Call], str | None]


def late(path: str) -> Callable[[Call], Form]:
    """Return a loader that imports the form at `module:name` on its first use."""
    return lambda call: _imported(path)


_imported = cache(resolve_name)


def torch_backend(form: Form) -> Backend:
    return Backend("torch", lambda call: form)


def numba_backend(load: Callable[[Call], Form], is_worth_it: Callable[[Call], bool] = lambda call: True) -> Backend:
    """Declare a CPU kernel. It needs no trial: the choice follows from the call alone, so a run repeats exactly."""

    def refusal(call: Call) -> str | None:
        return _why_no_address(call) or _why_no_kernel(call) or why_no_numba()

    return Backend("numba", load, refusal, devices=("cpu",), is_worth_it=is_worth_it)


@cache
def why_no_numba() -> str | None:
    try:
        import numba
    except ImportError as error:  # it also refuses a NumPy that is newer than it knows
        return f"Numba does not load ({error})"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


def _why_no_address(call: Call) -> str | None:
    for tensor in call.tensors().values():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_plain and tensor.is_cpu):
            return "it takes only plain tensors on the CPU"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is watching, as under make_fx, and would not see its work"
    return None


def triton_backend(load: Callable[[Call], Form], why_unsupported: Refusal = lambda call: None) -> Backend:
    """Declare a GPU kernel in Triton, ours or another library's."""

    def refusal(call: Call) -> str | None:
        return hardware.why_unavailable(call.first.device) or _why_no_kernel(call) or why_unsupported(call)

    return Backend("triton", load, refusal, devices=("cuda",), needs_trial=True)


def _why_no_kernel(call: Call) -> str | None:
    if call.has_double_precision():
        return "it has no float64"
    return "an input is empty" if any(tensor.numel() == 0 for tensor in call.tensors().values()) else None
