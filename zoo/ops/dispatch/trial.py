"""Check a kernel against the torch form, and time both, on noise that is shaped like a real call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from zoo.ops.dispatch import passes
from zoo.ops.dispatch.hardware import on_device
from zoo.ops.dispatch.op import Backend, Call, Form
from zoo.ops.dispatch.slices import MAX_POINTS
from zoo.ops.dispatch.table import Entry
from zoo.ops.precision import upcast
from zoo.utils.profiling import median_ms

SECONDS = 0.2
DEVICE_ROUNDS, CYCLES_PER_MS = 3, 2e6
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative, beside float64


def trial(backend: Backend, real: Call) -> Entry:
    """Return the table's entry for the backend. It is checked on a part of a large call, and timed on the whole."""
    device = real.first.device
    generator = torch.Generator(device).manual_seed(0)  # the caller's random numbers stay as they were
    # The caller may be autograd's own thread for this GPU, which then cannot serve these backward passes.
    with on_device(device), torch.autograd.set_multithreading_enabled(False):
        call = _on_noise(real, generator)
        forms = {"torch": call.torch_form(), backend.name: backend.load(call)}
        part = call.op.checked_part(call)
        error = _error(backend.load(part), part, _noise_for_outputs(part, generator))
        if not error < max(TOLERANCES.get(tensor.dtype, 0) for tensor in call.tensors().values()):
            return {"backend": "torch", "failure": f"off by {error:.1e}"}
        grads = _noise_for_outputs(call, generator)
        works = {name: partial(_both_passes, form, call, grads) for name, form in forms.items()}
        ms = median_ms(works, seconds=SECONDS)
        entry = {"backend": min(ms, key=ms.__getitem__), "error": error, "ms": ms, "shape": list(call.first.shape)}
        if device.type == "cuda":
            entry["device_ms"] = {name: _device_ms(work, ms[name]) for name, work in works.items()}
    return entry


def _device_ms(work: Callable[[], object], eager_ms: float) -> float:
    """Time `work` on the GPU in milliseconds, without the host's time: the GPU spins until all of it is queued."""
    times = []
    for _ in range(DEVICE_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(2 * eager_ms * CYCLES_PER_MS))
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(min(times), 4)


def _on_noise(call: Call, generator: torch.Generator) -> Call:
    """Return the call with random inputs. The real values could be zeros or NaN, which would prove nothing."""
    samples = max(MAX_POINTS // call.first[0].numel(), 2)

    def noise(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        empty = torch.empty_like(tensor[:samples] if name in call.op.per_sample else tensor)
        if tensor.dtype == torch.bool:
            return empty.bernoulli_(0.9, generator=generator)
        return empty.normal_(generator=generator)

    return call.op.make_valid(call.replace(**{name: noise(name, tensor) for name, tensor in call.tensors().items()}))


def _noise_for_outputs(call: Call, generator: torch.Generator) -> list[Tensor]:
    return [y.normal_(generator=generator) for y in call.op.empty_outputs(call)]


def _both_passes(form: Form, call: Call, grads: list[Tensor]) -> list[Tensor]:
    call = passes.with_leaves(call)
    outputs = passes.apply(form, call)
    results = [*outputs, *passes.by_autograd(outputs, list(call.inputs.values()), grads)]
    return [result.detach() for result in results if result is not None]


def _error(kernel: Form, call: Call, grads: list[Tensor]) -> float:
    """Return the worst relative error of the kernel's outputs and gradients, against torch in float64."""
    inputs = {name: upcast(t, torch.float64) for name, t in call.tensors().items() if t.dtype != torch.bool}
    exact = _both_passes(call.torch_form(), call.replace(**inputs), [upcast(dy, torch.float64) for dy in grads])
    sizes = torch.stack([expected.norm() for expected in exact])
    pairs = zip(_both_passes(kernel, call, grads), exact, strict=True)
    errors = torch.stack([(got - expected).norm() for got, expected in pairs])
    return float((errors / torch.where(sizes > 1e-9 * sizes.max(), sizes, sizes.max())).max())  # some are zero
