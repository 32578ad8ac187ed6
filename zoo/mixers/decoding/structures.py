"""Decode each operator in the way that suits its structure."""

from typing import Any

import torch
from torch import Tensor

from ess.operators import Convolution, Identity, Modal, Operator, Product, Softmax, StateSpace
from zoo.mixers.decoding.convolution import convolve
from zoo.mixers.decoding.history import extend, from_position
from zoo.mixers.decoding.recurrence import advance_modes, advance_state
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.layers.masking import join_masks
from zoo.ops.attention.api import attend
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import upcast


def advance(op: Operator, values: Tensor, state: Any, chunk: Chunk, backend: BackendName) -> tuple[Tensor, Any]:
    """Apply `op` to a chunk's `values`, (B, G, n, P), after all that `state` stands for. The first state is None."""
    if op.mask is not None:
        values = torch.where(op.mask[:, None, :, None], values, 0)
    if type(op) is Convolution:
        u = upcast(values.squeeze(3))
        y, state = convolve(u.clone() if op.pre_gate is None else u * op.pre_gate, op.weights, state, backend)
        return (y if op.post_gate is None else y * op.post_gate).unsqueeze(3), state
    if isinstance(op, StateSpace):
        return advance_state(op, values, state, backend)
    if isinstance(op, Modal):
        y, state = advance_modes(op, values.squeeze(3), state, chunk, backend)
        return y.unsqueeze(3), state
    if isinstance(op, Softmax):
        return _advance_attention(op, values, state, backend)
    if isinstance(op, Product):
        handed_on = []
        for factor, own in zip(op.factors, state or [None] * len(op.factors), strict=True):
            values, own = advance(factor, values, own, chunk, backend)
            handed_on.append(own)
        return values, handed_on
    if isinstance(op, Identity):
        return values, None
    raise NotImplementedError(
        f"A {type(op).__name__} operator has no state to carry between chunks. Decode its mixer with Mixer.step."
    )


def _advance_attention(op: Softmax, values: Tensor, state: Any, backend: BackendName) -> tuple[Tensor, Any]:
    """Attend from a chunk to the cached keys and its own, and return the output and the new state.

    The state is the keys and the values, each with its room to grow, and their mask.
    """
    old_keys, old_values, mask = state or ((None, None), (None, None), None)
    keys, all_values = extend(old_keys[0], old_keys[1], op.key), extend(old_values[0], old_values[1], values)
    length = keys[0].shape[2]
    mask = join_masks(mask, length - op.length, op.mask, op.length)
    y = attend(op.query, keys[0], all_values[0], causal=True, window=op.window, mask=mask, backend=backend)
    first = 0 if op.reach is None else max(length - op.reach, 0)
    return y, (
        from_position(first, *keys),
        from_position(first, *all_values),
        None if mask is None else mask[:, first:],
    )
