"""Running one form of an op under autograd."""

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
    """The outputs of `form`. With `on_failure`, an error is reported to it, and the torch form runs instead."""
    with no_autocast(call.first.device):
        if not isinstance(form, Passes):
            if on_failure is None:
                outputs = form(*call.inputs, **call.options)
                return (outputs,) if isinstance(outputs, Tensor) else outputs
            with _reporting(call, on_failure):
                return apply(form, call)
            return apply(call.op.torch, call)
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in call.inputs):
            return _OwnBackward.apply(form, call._replace(inputs=()), on_failure, *call.inputs)
        return _forward(form, call, on_failure, save=False)[0]


def gradients(form: Form, call: Call, grads: Sequence[Tensor], on_failure: OnFailure | None = None) -> Inputs:
    """The gradient of each input, from the inputs alone."""
    if isinstance(form, Passes) and not form.saves:
        return _backward(form, call, grads, (), on_failure)
    with torch.inference_mode(False):  # it also turns autograd back on inside a custom op
        call = with_leaves(call)
        return by_autograd(apply(form, call, on_failure), call.inputs, grads)


def with_leaves(call: Call) -> Call:
    """The call on detached inputs that need their gradients."""
    inputs, places = list(call.inputs), call.differentiable()
    for place, tensor in enumerate(inputs):
        if tensor is not None:
            inputs[place] = tensor.detach().requires_grad_(place in places)
    return call._replace(inputs=inputs)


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
        outputs, saved = _forward(form, call._replace(inputs=inputs), on_failure, save=True)
        ctx.form, ctx.call, ctx.on_failure, ctx.count, ctx.failed = form, call, on_failure, len(inputs), saved is None
        ctx.save_for_backward(*inputs, *(saved or ()))
        return tuple(y.detach() for y in outputs)  # autograd forbids changing a view that was made in here

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        call, saved = ctx.call._replace(inputs=tensors[: ctx.count]), tensors[ctx.count :]
        if torch.is_grad_enabled():  # second derivatives
            # A view for each place, or a tensor that is passed twice would get its whole gradient in both.
            call = call._replace(inputs=[None if tensor is None else tensor.view_as(tensor) for tensor in call.inputs])
            results = by_autograd(apply(call.op.reference, call), call.inputs, grads, create_graph=True)
        elif ctx.failed:
            results = gradients(call.op.torch, call, grads)
        else:
            results = _backward(ctx.form, call, grads, saved, ctx.on_failure)
        return None, None, None, *results


def _forward(form: Passes, call: Call, on_failure: OnFailure | None, *, save: bool) -> tuple[Outputs, Inputs | None]:
    """The outputs and what was saved, which is None after a failure."""
    with _reporting(call, on_failure):
        return form.forward(*call.inputs, save=save, **call.options)
    return apply(call.op.torch, call), None


def _backward(form: Passes, call: Call, grads: Sequence[Tensor], saved: Inputs, on_failure: OnFailure | None) -> Inputs:
    with _reporting(call, on_failure), no_autocast(call.first.device):
        return form.backward(grads, saved, *call.inputs, **call.options)
    return gradients(call.op.torch, call, grads)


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
