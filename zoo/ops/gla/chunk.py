"""The chunked scan of linear attention: matrix products inside chunks, one state between them.

The usual form scales queries by the cumulative decay and keys by its inverse, which overflows under
strong gates. Here it covers only blocks short enough to be safe, a single position if need be. Blocks
then merge in pairs up to the chunk, by products of decays that never exceed 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.carry import carry
from zoo.ops.gla import fla
from zoo.ops.precision import no_autocast, working_dtype

SAFE_LOG_DECAY = -30.0  # the most that a block may forget; exp(30) is far inside float32


def chunk_gla(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor) -> Tensor:
    """`S_t = diag(exp(log_decay_t)) S_{t-1} + key_t value_tᵀ` and `y_t = S_tᵀ query_t`.

    `query`, `key` and `log_decay` (at most 0) broadcast to (B, G, L, N), and have all L positions.
    `value` and the result are (B, G, L, P). The result has at least float32.
    """
    if fla.is_supported(query, value):
        return fla.scan(query, key, value, log_decay)
    length, dtype = value.shape[-2], working_dtype(query, key, value, log_decay)
    chunk = 32 if value.device.type == "cpu" and query.shape[-1] <= 32 else 64
    q, k, v, g = (_pad(tensor.to(dtype), chunk) for tensor in (query, key, value, log_decay))
    with no_autocast(value.device):
        block = _safe_block(g, chunk)
        q, k, v, g = (tensor.unflatten(-2, (-1, block)) for tensor in (q, k, v, g))  # (B, G, blocks, block, ·)
        y, q, k, decay = _within_blocks(q, k, v, g)
        while block < chunk:
            y, q, k, v, decay = _merge_pairs(y, q, k, v, decay)
            block *= 2
        written = (k.mT @ v).movedim(2, 0)  # (chunks, B, G, N, P)
        states = carry(written, decay.mT.movedim(2, 0), False)
        incoming = torch.cat([torch.zeros_like(states[:1]), states[:-1]]).movedim(0, 2)
        return (y + q @ incoming).flatten(2, 3)[:, :, :length]


def _within_blocks(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each block's own outputs, its queries decayed from its start, its keys to its end, and its decay."""
    if g.shape[-2] == 1:
        return (q * k).sum(-1, keepdim=True) * v, q * g.exp(), torch.broadcast_tensors(k, g)[0], g.exp()
    since_start = g.cumsum(-2).exp()
    q, k, decay = q * since_start, k / since_start, since_start[..., -1:, :]
    return (q @ k.mT).tril() @ v, q, k * decay, decay


def _merge_pairs(y: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
    (y0, y1), (q0, q1), (k0, k1), (v0, v1), (decay0, decay1) = (
        tensor.unflatten(2, (-1, 2)).unbind(3) for tensor in (y, q, k, v, decay)
    )
    halves = (y0, y1 + (q1 @ k0.mT) @ v0), (q0, q1 * decay0), (k0 * decay1, k1), (v0, v1)
    return *(torch.cat(pair, dim=-2) for pair in halves), decay0 * decay1


def _safe_block(g: Tensor, chunk: int) -> int:
    if not _can_read(g):
        return 1
    block = chunk
    while block > 1 and not g.detach().unflatten(-2, (-1, block)).sum(-2).amin() >= SAFE_LOG_DECAY:
        block //= 2
    return block


def _can_read(tensor: Tensor) -> bool:
    """A graph that is being traced or captured must serve any values."""
    if torch.compiler.is_compiling() or tensor.is_meta or tensor.numel() == 0:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _pad(tensor: Tensor, chunk: int) -> Tensor:
    return F.pad(tensor, (0, 0, 0, -tensor.shape[-2] % chunk)).contiguous()
