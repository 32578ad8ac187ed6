"""Linear recurrences with a diagonal transition."""

import torch
from torch import Tensor

from ess.operators.base import Operator, broadcast_shape, indices


class Recurrence(Operator):
    """`s_t = exp(Δ_t log_decay_t) ⊙ s_{t-1} + Δ_t key_t u_t` and `y_t = query_t · s_t + skip u_t`.

    Args:
        query: It broadcasts to (B, G, L, N), for a state of size N. Give it size 1 along the axes that it shares.
        key: Likewise.
        log_decay: Likewise, and at most 0.
        step: Δ, (B, G, L). None is 1.
        skip: (G,), or None.
        causal: With False the same features are scanned both ways, and the diagonal counts once.
        mask: (B, L) bool, True on real tokens. A masked position writes and reads nothing, and still decays the state.
    """

    min_log_decay: float | None = None  # for one position, where the layer bounds it

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        log_decay: Tensor,
        *,
        step: Tensor | None = None,
        skip: Tensor | None = None,
        causal: bool = True,
        mask: Tensor | None = None,
    ) -> None:
        shapes = {"query": query.shape, "key": key.shape, "log_decay": log_decay.shape}
        if any(len(shape) != 4 for shape in shapes.values()):
            raise ValueError(f"query, key and log_decay must be (B, G, L, N), not {list(map(tuple, shapes.values()))}.")
        if step is not None:
            shapes["step"] = step[..., None].shape
        if skip is not None:
            shapes["skip"] = skip[:, None, None].shape
        batch, groups, length, self.state_size = broadcast_shape(**shapes)
        self.query, self.key, self.log_decay, self.step = query, key, log_decay, step
        self.skip = None if skip is None else skip[None]  # (1, G)
        super().__init__(batch, groups, length, causal=causal, mask=mask)

    def theoretical_state(self, sources: Tensor) -> Tensor:
        return torch.full_like(sources, self.state_size)

    def factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and log-decay with the step and the mask folded in. Each has all L positions."""
        query, key, log_decay = self.query, self.key, self.log_decay
        if self.step is not None:
            key, log_decay = key * self.step[..., None], log_decay * self.step[..., None]
        if self.mask is not None:
            real = self.mask[:, None, :, None]
            query, key = torch.where(real, query, 0), torch.where(real, key, 0)
            log_decay = torch.where(real | ~log_decay.isnan(), log_decay, 0)
        size = (-1, -1, self.length, self.state_size)
        return query.expand(size), key.expand(size), log_decay.expand(*size[:3], -1)

    def span(self, positions: slice) -> "Recurrence":
        """The same recurrence over some of its positions, from an empty state."""
        part = self.map(lambda t: t[:, :, positions] if t.ndim > 2 and t.shape[2] > 1 else t)
        part.length = len(range(self.length)[positions])
        return part._resized(self.batch, self.groups, None if self.mask is None else self.mask[:, positions])

    def _block(self, rows: slice, columns: slice) -> Tensor:
        query, key, log_decay = self.factors()
        block = _lower_block(query, key, log_decay, rows, columns, diagonal=True)
        if not self.causal:
            mirrored = (slice(self.length - part.stop, self.length - part.start) for part in (rows, columns))
            upper = _lower_block(query.flip(2), key.flip(2), log_decay.flip(2), *mirrored, diagonal=False)
            block = block + upper.flip(-2, -1)
        if self.skip is None:
            return block
        i, j = indices(rows, columns, block.device)
        return block + self.skip[..., None, None] * (i == j)


def _lower_block(
    query: Tensor, key: Tensor, log_decay: Tensor, rows: slice, columns: slice, *, diagonal: bool
) -> Tensor:
    """`T[i, j] = Σ_n query[i, n] key[j, n] exp(Σ_{j < t ≤ i} log_decay[t, n])` below the diagonal.

    The sums start afresh for each column, since a difference of long sums loses the weak decays.
    """
    i, j = indices(rows, columns, query.device)
    first = min(rows.start, columns.stop)
    after_column = torch.arange(first, rows.stop, device=query.device)[:, None] > j
    lead = sum_after(log_decay[:, :, columns.start : first])  # the part before the block's rows
    lead = torch.nn.functional.pad(lead, (0, 0, 0, len(j) - lead.shape[2]))  # (B, G, columns, N or 1)
    query, key = query[:, :, rows], key[:, :, columns]

    def decay(n: int) -> Tensor:
        sums = torch.where(after_column, log_decay[:, :, first : rows.stop, n, None], 0).cumsum(2)
        return (sums[:, :, rows.start - first :] + lead[:, :, None, :, n]).exp()

    if log_decay.shape[-1] == 1:
        dtype = torch.promote_types(query.dtype, key.dtype)
        block = query.to(dtype) @ key.to(dtype).mT * decay(0)
    else:
        block = query.new_zeros(())
        for n in range(log_decay.shape[-1]):
            block = block + query[..., n, None] * key[..., None, :, n] * decay(n)
    return torch.where(i >= j if diagonal else i > j, block, 0)


def sum_after(terms: Tensor) -> Tensor:
    """For each position on the axis before the last, the sum of the later terms."""
    later = torch.cat([terms[..., 1:, :], torch.zeros_like(terms[..., :1, :])], dim=-2)
    return later.flip(-2).cumsum(-2).flip(-2)
