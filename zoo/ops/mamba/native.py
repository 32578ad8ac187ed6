"""Run Mamba's scan in torch, by whichever of `steps` and `spans` suits the call."""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.carry import WIDE_STEP
from zoo.ops.dispatch.passes import by_autograd
from zoo.ops.mamba import reference, spans, steps
from zoo.ops.precision import no_autocast


def scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output and the final state. All tensors must have one dtype."""
    form = steps if u.is_cpu and len(u) * A.numel() >= WIDE_STEP else spans
    return _Scan.apply(form, *(tensor.contiguous() for tensor in (u, delta, A, B, C)), state)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        y, checkpoints = form.forward(*inputs)
        ctx.form = form
        ctx.save_for_backward(checkpoints, *inputs)
        return y, checkpoints[-1].mT.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        checkpoints, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # second derivatives
            inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            return None, *by_autograd(reference.by_steps(*inputs), inputs, (dy, dfinal), create_graph=True)
        with no_autocast(dy.device):
            *grads, dinitial = ctx.form.backward(dy.contiguous(), dfinal, checkpoints, *inputs[:-1])
        return None, *grads, dinitial if ctx.needs_input_grad[-1] else None
