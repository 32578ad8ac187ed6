"""Run one form of an op under autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zoo.ops.dispatch.hardware import on_device
from zoo.ops.dispatch.op import Call, Form, Inputs, Outputs, Passes
from zoo.ops.precision import no_autocast
from zoo.utils.errors import is_out_of_memory

OnFailure = Callable[[Call, Exception], None]


def apply(form: Form, call: Call, on_failure: OnFailure | None = None) -> Outputs:
    """Return the outputs of `form`. With `on_failure`, an error is reported to it, and the torch form runs instead."""
    inputs = call.inputs.values()
    with no_autocast(call.first.device):
        if not isinstance(form, Passes):
            if on_failure is None:
                outputs = form(*inputs, **call.options)
                return (outputs,) if isinstance(outputs, Tensor) else outputs
            with _reporting(call, on_failure):
                return apply(form, call)
            return apply(call.torch_form(), call)
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
            return _OwnBackward.apply(form, call, on_failure, *inputs)
        return _forward(form, call, on_failure, save=False)[0]


def gradients(
    form: Form, call: Call, grads: Sequence[Tensor], on_failure: OnFailure | None = None
) -> dict[str, Tensor | None]:
    """Return the gradient of each input by its name, from the inputs alone."""
    if isinstance(form, Passes) and not form.saves:
        results = _backward(form, call, grads, (), on_failure)
    else:
        with torch.inference_mode(False):  # it also turns autograd back on inside a custom op
            call = with_leaves(call)
            results = by_autograd(apply(form, call, on_failure), list(call.inputs.values()), grads)
    return dict(zip(call.inputs, results, strict=True))


def with_leaves(call: Call) -> Call:
    """Return the call on detached inputs that need their gradients."""
    wanted = call.differentiable()
    return call.replace(**{name: t.detach().requires_grad_(name in wanted) for name, t in call.tensors().items()})


def by_autograd(outputs: Outputs, inputs: Inputs, grads: Sequence[Tensor], *, create_graph: bool = False) -> Inputs:
    leaves = {place: tensor for place, tensor in enumerate(inputs) if tensor is not None and tensor.requires_grad}
    used = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if y.requires_grad]
    results = torch.autograd.grad(
        [y for y, _ in used],
        list(leaves.values()),
        [dy for _, dy in used],
        create_graph=create_graph,
        materialize_grads=True,
    )
    by_place = dict(zip(leaves, results, strict=True))
    return [by_place.get(place) for place in range(len(inputs))]


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Passes, call: Call, on_failure: OnFailure | None, *inputs: Tensor | None) -> Outputs:
        outputs, saved = _forward(form, call, on_failure, save=True)
        ctx.form, ctx.op, ctx.options, ctx.on_failure = form, call.op, call.options, on_failure
        ctx.failed = saved is None
        ctx.save_for_backward(*inputs, *(saved or ()))
        return tuple(y.detach() for y in outputs)  # autograd forbids changing a view that was made in here

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, len(ctx.op.inputs)
        call = Call(ctx.op, dict(zip(ctx.op.inputs, tensors[:count], strict=True)), ctx.options)
        needs_graph = torch.is_grad_enabled()  # for second derivatives
        if needs_graph or any(map(_is_batched, grads)):
            with torch.enable_grad():
                # A view for each input, or a tensor that is passed twice would get its whole gradient in both.
                call = call.replace(**{name: tensor.view_as(tensor) for name, tensor in call.tensors().items()})
                outputs = apply(call.op.reference, call)
            results = by_autograd(outputs, list(call.inputs.values()), grads, create_graph=needs_graph)
        elif ctx.failed:
            results = list(gradients(call.torch_form(), call, grads).values())
        else:
            results = _backward(ctx.form, call, grads, tensors[count:], ctx.on_failure)
        return None, None, None, *results


def _is_batched(grad: Tensor) -> bool:
    """Tell whether the backward pass runs under `vmap`, as for a Jacobian. Its tensors have no address."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad)


def _forward(form: Passes, call: Call, on_failure: OnFailure | None, *, save: bool) -> tuple[Outputs, Inputs | None]:
    """Return the outputs and what was saved, which is None after a failure."""
    with _reporting(call, on_failure):
        return form.forward(*call.inputs.values(), save=save, **call.options)
    return apply(call.torch_form(), call), None


def _backward(form: Passes, call: Call, grads: Sequence[Tensor], saved: Inputs, on_failure: OnFailure | None) -> Inputs:
    with _reporting(call, on_failure), no_autocast(call.first.device):
        return form.backward(grads, saved, *call.inputs.values(), **call.options)
    return list(gradients(call.torch_form(), call, grads).values())


@contextmanager
def _reporting(call: Call, on_failure: OnFailure | None) -> Iterator[None]:
    """Run on the call's device, and hand an error to `on_failure` where there is one."""
    try:
        with on_device(call.first.device):
            yield
    except Exception as error:  # Triton compiles anew for some shapes, and a compiler can raise anything
        if on_failure is None or is_out_of_memory(error):
            raise
        on_failure(call, error)
