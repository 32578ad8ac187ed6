"""Applying a causal operator to the next chunk of a sequence, given what the chunks before it left behind.

structure             what is carried                  cost of a token
recurrence, S4D       the state                        constant
convolution           every gated value so far         linear in the past
attention             keys and values, in its window   linear in the past, or in the window
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ess.operators import Convolution, Identity, Modal, Operator, Product, Softmax, StateSpace
from zoo.mixers.execute import scan
from zoo.mixers.layers.masking import join_masks
from zoo.ops import fft_conv
from zoo.ops.attention.api import attend
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.modes import powers
from zoo.ops.precision import upcast


class Cache(NamedTuple):
    """What a mixer's `step` returns as its state. Every tensor in it has the batch as its first axis."""

    mixer_type: str  # a description and not the instance, so that a copy of the mixer can go on from it
    position: int
    conv_inputs: Tensor  # the last inputs, (B, ·, D), as far back as the short convolutions reach
    conv_mask: Tensor | None  # theirs. It is None until a chunk has had a mask
    states: dict[str, Any]  # by branch

    def reorder(self, indices: Tensor) -> "Cache":
        """The state of these samples, which may repeat, as in a beam search."""
        return select_samples(self, indices)

    def detach(self) -> "Cache":
        """The same state without its autograd history, as for truncated backpropagation through time."""
        return tree_map_only(Tensor, Tensor.detach, self)

    def extended(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A chunk and its mask, each after what is kept of the earlier ones."""
        joined = join_masks(self.conv_mask, self.conv_inputs.shape[1], mask, x.shape[1])
        return torch.cat([self.conv_inputs, x], dim=1), joined


def select_samples(state: Any, indices: Tensor) -> Any:
    """Index the first axis of every tensor in nested tuples, lists and dicts."""
    return tree_map_only(Tensor, lambda tensor: tensor[torch.as_tensor(indices, device=tensor.device)], state)


def advance(op: Operator, values: Tensor, old: int, states: Any, backend: BackendName) -> tuple[Tensor, Any]:
    """`op` covers `old` positions that are done, and then those of `values`, (B, G, n, P). `states` starts as None."""
    if op.mask is not None:
        values = torch.where(op.mask[:, None, old:, None], values, 0)
    if isinstance(op, StateSpace):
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


def convolve_last(z: Tensor, taps: Tensor, count: int, backend: BackendName) -> Tensor:
    """The last `count` positions of the causal convolution of `z`, (B, G, L), with at least L taps."""
    if count == 1:
        return (z * taps[..., : z.shape[-1]].flip(-1)).sum(-1, keepdim=True)
    return fft_conv(z, taps, backend=backend)[..., -count:]


def _advance_modes(op: Modal, u: Tensor, state: Tensor | None, backend: BackendName) -> tuple[Tensor, Tensor]:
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
    op: Convolution, u: Tensor, old: int, past: Tensor | None, backend: BackendName
) -> tuple[Tensor, Tensor]:
    z = upcast(u) if op.pre_gate is None else upcast(u) * op.pre_gate[..., old:]
    z = z if past is None else torch.cat([past, z], dim=-1)  # (B, G, all positions so far)
    y = convolve_last(z, op.weights, u.shape[-1], backend)
    return (y if op.post_gate is None else y * op.post_gate[..., old:])[..., None], z


def _advance_attention(op: Softmax, values: Tensor, old: int, past: Any, backend: BackendName) -> tuple[Tensor, Any]:
    """The state is the keys, the values and their mask."""
    key, mask = op.key[:, :, old:], None if op.mask is None else op.mask[:, old:]
    if past is not None:
        past_key, past_values, past_mask = past
        mask = join_masks(past_mask, past_key.shape[2], mask, key.shape[2])
        key, values = torch.cat([past_key, key], dim=2), torch.cat([past_values, values], dim=2)
    first = 0 if op.reach is None else max(key.shape[2] - op.reach, 0)
    y = attend(op.query[:, :, old:], key, values, causal=True, window=op.window, mask=mask, backend=backend)
    return y, (key[:, :, first:], values[:, :, first:], None if mask is None else mask[:, first:])
