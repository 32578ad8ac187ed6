"""Compute the scan in torch, with matrix products inside chunks and one state between chunks.

It reads no value on the host.
The usual form scales queries by the cumulative decay and keys by its inverse, which overflows under strong gates. With
one decay for a head, a chunk's matrix of decays is built directly instead. With one for each entry of the state, that
form covers only blocks too short to overflow, which then merge in pairs by decays that never exceed 1.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.carry import carry
from zoo.ops.dispatch.op import Outputs
from zoo.ops.launching import cdiv, next_power_of_2
from zoo.ops.precision import working_dtype

MAX_EXPONENT = 70  # from the middle of a block to its edge. float32 ends at 88


def scan(v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None) -> Outputs:
    length, dtype = v.shape[-2], working_dtype(q, k, v, g)
    chunk = min(next_power_of_2(length), 32 if v.device.type == "cpu" else 64)
    block, within_blocks = chunk, _with_one_decay
    if g.shape[-1] > 1:
        g, block = bounded_block(g, min_g, chunk, dtype)
        within_blocks = _with_many_decays
    if block == chunk and v.is_cpu:  # chunks of any size do, so hardly any padding is needed
        block = chunk = cdiv(length, cdiv(length, chunk))
    q, k, v, g = (_in_blocks(tensor.to(dtype), chunk, block) for tensor in (q, k, v, g))  # (B, G, blocks, block, ·)
    y, q, k, decay = within_blocks(q, k, v, g)
    while block < chunk:
        y, q, k, v, decay = _merge_pairs(y, q, k, v, decay)
        block *= 2
    written = k.mT @ v  # (B, G, chunks, N, P)
    initial = torch.zeros_like(written[:, :, :1]) if state is None else state.to(dtype)[:, :, None]
    states = carry(torch.cat([initial, written], dim=2).movedim(2, 0), decay.mT.movedim(2, 0)).movedim(0, 2)
    y = (y + q @ states[:, :, :-1]).flatten(2, 3)
    return y if y.shape[2] == length else y[:, :, :length], states[:, :, -1].clone()


def bounded_block(g: Tensor, min_g: float | None, block: int, dtype: torch.dtype) -> tuple[Tensor, int]:
    """Return `g` with a lower bound, and `block` halved until the decays within it cannot overflow."""
    if min_g is None:  # a decay below the dtype's resolution changes nothing
        min_g = math.log(torch.finfo(dtype).eps / 2)
        g = g.clamp(min=min_g)
    while block > 2 and -min_g * block / 2 > MAX_EXPONENT:
        block //= 2
    return g, block


def decays_between(g: Tensor) -> Tensor:
    """Return the decay from each position j of a block to each i ≥ j: (..., block, 1) -> (..., i, j)."""
    # The sums start afresh for each column, since a difference of long sums loses the weak decays.
    return g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp()


def _with_one_decay(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scan within each block, where a head has one decay.

    Return each block's own outputs, its queries decayed from its start, its keys decayed to its end, and its decay.
    """
    between, since_start = decays_between(g), g.cumsum(-2).exp()
    return (q @ k.mT * between).tril() @ v, q * since_start, k * between[..., -1, :, None], since_start[..., -1:, :]


def _with_many_decays(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scan within each block as `_with_one_decay` does, where each entry of the state has its own decay."""
    sums = g.cumsum(-2)
    middle = sums[..., (g.shape[-2] - 1) // 2, None, :]
    from_middle = sums - middle
    q, k = (
        q * from_middle.exp(),
        k * (-from_middle).exp(),
    )  # the gradient of a division would square the divisor, and overflow
    first_half, second_half = middle.exp(), from_middle[..., -1:, :].exp()
    return (q @ k.mT).tril() @ v, q * first_half, k * second_half, first_half * second_half


def _merge_pairs(y: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
    (y0, y1), (q0, q1), (k0, k1), (v0, v1), (decay0, decay1) = (
        tensor.unflatten(2, (-1, 2)).unbind(3) for tensor in (y, q, k, v, decay)
    )
    halves = (y0, y1 + (q1 @ k0.mT) @ v0), (q0, q1 * decay0), (k0 * decay1, k1), (v0, v1)
    return *(torch.cat(pair, dim=-2) for pair in halves), decay0 * decay1


def _in_blocks(tensor: Tensor, chunk: int, block: int) -> Tensor:
    if rest := -tensor.shape[-2] % chunk:
        tensor = F.pad(tensor, (0, 0, 0, rest))
    return tensor.contiguous().unflatten(-2, (-1, block))
