"""The kinds of backend that ops share."""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Backend, Call, Form

Refusal = Callable[[Call], str | None]


def late(path: str) -> Callable[[Call], Form]:
    """Return a loader that imports the form at `module:name` on its first use."""
    return lambda call: _imported(path)


_imported = cache(resolve_name)


def torch_backend(form: Form) -> Backend:
    return Backend("torch", lambda call: form)


def triton_backend(load: Callable[[Call], Form], why_unsupported: Refusal = lambda call: None) -> Backend:
    """Declare a GPU kernel in Triton, ours or another library's."""

    def refusal(call: Call) -> str | None:
        return hardware.why_unavailable(call.first.device) or _why_no_kernel(call) or why_unsupported(call)

    return Backend("triton", load, refusal, devices=("cuda",), needs_trial=True)


def _why_no_kernel(call: Call) -> str | None:
    if call.has_double_precision():
        return "it has no float64"
    return "the input is empty" if call.first.numel() == 0 else None
