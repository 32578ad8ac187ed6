"""Applying a causal operator to the next chunk of a sequence, given what the chunks before it left behind.

structure             what is carried                  cost of a token
recurrence, S4D       the state                        constant
convolution           every gated value so far         linear in the past
attention             keys and values, in its window   linear in the past, or in the window
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ess.operators import Convolution, Identity, Modal, Operator, Product, Recurrence, Softmax
from zoo.mixers.execute import scan
from zoo.ops import fft_conv
from zoo.ops.attention import attend
from zoo.ops.dispatch.op import Backend
from zoo.ops.fftconv.modes import powers
from zoo.ops.precision import upcast


class Cache(NamedTuple):
    mixer_type: str  # a class and not an instance, so that a copy of the mixer can go on from it
    position: int
    conv_inputs: Tensor  # the last inputs, (B, ·, D), as far back as the short convolutions reach
    states: dict[str, Any]  # by branch


def advance(op: Operator, values: Tensor, old: int, states: Any, backend: Backend) -> tuple[Tensor, Any]:
    """`op` covers `old` positions that are done, and then those of `values`, (B, G, n, P). `states` starts as None."""
    if isinstance(op, Recurrence):
        return scan(op.span(slice(old, None)), values, states, backend)
    if isinstance(op, Modal):
        return _advance_modes(op, values.squeeze(-1), states, backend)
    if isinstance(op, Convolution):
        return _advance_convolution(op, values.squeeze(-1), old, states, backend)
    if isinstance(op, Softmax):
        return _advance_attention(op, values, old, states, backend)
    if isinstance(op, Product):
        handed_on = []
        for factor, own in zip(op.factors, states or [None] * len(op.factors), strict=True):
            values, own = advance(factor, values, old, own, backend)
            handed_on.append(own)
        return values, handed_on
    if isinstance(op, Identity):
        return values, None
    raise NotImplementedError(f"A {type(op).__name__} operator has nothing to carry. Use Mixer.step for its mixer.")


def _advance_modes(op: Modal, u: Tensor, state: Tensor | None, backend: Backend) -> tuple[Tensor, Tensor]:
    """The state is (B, G, M), complex: each mode's sum over the past inputs."""
    rates, residues = (torch.view_as_complex(tensor) for tensor in (op.rates, op.residues))  # (1, G, M)
    turns = powers(rates, torch.arange(u.shape[-1] + 1, device=u.device))  # (1, G, M, n + 1)
    y = fft_conv(u, op.weights, backend=backend)
    written = (turns[..., :-1].flip(-1) @ upcast(u).to(turns.dtype)[..., None]).squeeze(-1)
    if state is None:
        return y[..., None], written
    from_the_past = 2 * ((residues * state)[..., None, :] @ turns[..., 1:]).real.squeeze(-2)
    return (y + from_the_past)[..., None], turns[..., -1] * state + written


def _advance_convolution(
    op: Convolution, u: Tensor, old: int, past: Tensor | None, backend: Backend
) -> tuple[Tensor, Tensor]:
    count = u.shape[-1]
    z = upcast(u) if op.pre_gate is None else upcast(u) * op.pre_gate[..., old:]
    z = z if past is None else torch.cat([past, z], dim=-1)  # (B, G, all positions so far)
    if count == 1:
        y = (z * op.weights[..., : z.shape[-1]].flip(-1)).sum(-1, keepdim=True)
    else:
        y = fft_conv(z, op.weights, backend=backend)[..., -count:]
    return (y if op.post_gate is None else y * op.post_gate[..., old:])[..., None], z


def _advance_attention(
    op: Softmax, values: Tensor, old: int, past: tuple[Tensor, Tensor] | None, backend: Backend
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    key = op.key[:, :, old:]
    if past is not None:
        key, values = torch.cat([past[0], key], dim=2), torch.cat([past[1], values], dim=2)
    first = 0 if op.reach is None else max(key.shape[2] - op.reach, 0)
    y = attend(op.query[:, :, old:], key, values, causal=True, window=op.window, backend=backend)
    return y, (key[:, :, first:], values[:, :, first:])
