"""Pick the backend for a call, and run it. No other module makes that choice.

Under `torch.compile` an op is opaque and picks its backend as it runs, so a new length costs no new graph. There it
keeps only its inputs for the backward pass.
"""

import ast
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from zoo.ops.dispatch import auto, hardware, passes
from zoo.ops.dispatch.op import OPS, BackendName, Call, Form, Op, Outputs
from zoo.utils.errors import InputError, check_choice


def run(op: Op, backend: str, **arguments: Any) -> Outputs:
    """Return the op's outputs, by the backend of that name."""
    check_choice("backend", backend, BackendName)
    call = op.call(**arguments)
    if backend == "reference" or needs_reference():
        return passes.apply(op.reference, call)
    if _is_counting_flops():  # the counter sees only torch's matrix products and convolutions
        return passes.apply(call.torch_form() if op.has_countable_torch_form else op.reference, call)
    if not is_traced(call.first):
        form, on_failure = _choose(call, backend)
        return passes.apply(form, call, on_failure)
    if _is_left_to_the_compiler(call, backend):
        return passes.apply(call.torch_form(), call)
    places = "".join(["-" if tensor is None else "x" for tensor in call.inputs.values()])
    literal = "".join([f"{name!r}: {value!r}, " for name, value in call.options.items()])
    return tuple(opaque_forward(list(call.tensors().values()), op.name, places, literal, backend))


def is_traced(tensor: Tensor) -> bool:
    """Test whether the tensor may be a placeholder, as under `torch.compile`, `torch.export` and `torch.jit.trace`."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) not in (Tensor, nn.Parameter)


def needs_reference() -> bool:
    """Test whether only plain torch will do: under `torch.func`, forward-mode derivatives and an export to ONNX."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return is_onnx_export() or (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export())


def is_onnx_export() -> bool:
    """Tell whether `torch.onnx.export` is tracing this call, with `dynamo=True`."""
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def _is_counting_flops() -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(type(mode).__name__.endswith("FlopCounterMode") for mode in _get_current_dispatch_mode_stack())


def _is_left_to_the_compiler(call: Call, name: str) -> bool:
    """Tell whether to trace the torch form. An export is portable that way, but a CPU's kernels beat the compiler's."""
    op, is_exporting = call.op, torch.compiler.is_exporting()
    if name == "auto" and call.first.is_cpu and torch.compiler.is_compiling() and not is_exporting:
        name = "numba"
    return op.is_traceable and (op.has_free_length or not is_exporting) and op.backend(name).name == "torch"


def _choose(call: Call, name: str) -> tuple[Form, passes.OnFailure | None]:
    """Return the form that runs, and the function to call if it fails. That is None unless torch can take over."""
    if name != "auto":
        backend = call.op.backend(name)
        if reason := backend.why_unsupported(call):
            raise InputError(f"The {name} backend cannot run {call.op.name}: {reason}. Use the backend 'auto'.")
        return backend.load(call), None
    device = hardware.device_type(call.first.device)
    for backend in call.op.backends:
        is_for_device = backend.devices is None or device in backend.devices
        if not is_for_device or not backend.is_worth_it(call) or backend.why_unsupported(call):
            continue
        if not backend.needs_trial:
            return backend.load(call), None
        if auto.DECISIONS.prefers(backend, call):
            try:
                return backend.load(call), partial(auto.DECISIONS.fall_back, backend)
            except Exception as error:  # the table may come from a machine on which its library loads
                auto.DECISIONS.fall_back(backend, call, error)
    raise AssertionError(f"{call.op.name} has no torch backend.")


@torch.library.custom_op("zoo::forward", mutates_args=())
def opaque_forward(tensors: list[Tensor], name: str, places: str, options: str, backend: str) -> list[Tensor]:
    """Run the op `name` as one custom op, which the compiler does not look into.

    `places` has an x for each input that is in `tensors`. `options` is the inside of a dict's literal.
    """
    call = _unpack(tensors, name, places, options)
    form, on_failure = _choose(call, backend)
    with torch.no_grad():
        return _conform(passes.apply(form, call, on_failure), _empty_outputs(tensors, name, places, options), tensors)


@torch.library.custom_op("zoo::backward", mutates_args=())
def _opaque_backward(
    grads: list[Tensor], tensors: list[Tensor], name: str, places: str, options: str, backend: str
) -> list[Tensor]:
    call = _unpack(tensors, name, places, options)
    form, on_failure = _choose(call, backend)
    results = passes.gradients(form, call, grads, on_failure)
    empties = _empty_grads(grads, tensors, name, places, options)
    return _conform([results[name] for name in call.differentiable()], empties, [*grads, *tensors])


def _unpack(tensors: list[Tensor], name: str, places: str, options: str) -> Call:
    if name not in OPS:  # a saved export, in a process that has built no mixer
        import_module("zoo.mixers")
    op, remaining = OPS[name], iter(tensors)
    inputs = {name: next(remaining) if place == "x" else None for name, place in zip(op.inputs, places, strict=True)}
    return Call(op, inputs, _parse(options))


@lru_cache
def _parse(options: str) -> dict[str, Any]:
    return ast.literal_eval("{" + options + "}")


def _conform(results: Any, empties: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Copy each result that differs from its `empties` in layout or dtype, or that shares memory with another tensor.

    A compiled graph relies on the promised strides and dtypes, and on results that share no memory.
    """
    taken, conformed = {tensor.untyped_storage().data_ptr() for tensor in inputs}, []
    for result, empty in zip(results, empties, strict=True):
        address = result.untyped_storage().data_ptr()
        fits = (result.stride(), result.dtype, result.storage_offset()) == (empty.stride(), empty.dtype, 0)
        conformed.append(result if fits and address not in taken else empty.copy_(result))
        taken.add(address)
    return conformed


@opaque_forward.register_fake
def _empty_outputs(tensors: list[Tensor], name: str, places: str, options: str, backend: str = "") -> list[Tensor]:
    call = _unpack(tensors, name, places, options)
    return list(call.op.empty_outputs(call))


@_opaque_backward.register_fake
def _empty_grads(
    grads: list[Tensor], tensors: list[Tensor], name: str, places: str, options: str, backend: str = ""
) -> list[Tensor]:
    call = _unpack(tensors, name, places, options)
    return [torch.empty_like(call[name]) for name in call.differentiable()]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.strings = inputs[1:]
    ctx.save_for_backward(*inputs[0])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    call = _unpack(tensors, *ctx.strings[:3])
    results = dict(zip(call.differentiable(), _opaque_backward(grads, tensors, *ctx.strings), strict=True))
    return [results.get(name) for name in call.tensors()], None, None, None, None


opaque_forward.register_autograd(_differentiate, setup_context=_keep_inputs)
