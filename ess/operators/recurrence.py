"""Describe linear recurrences with a diagonal transition."""

import torch
from torch import Tensor

from ess.operators.base import indices
from ess.operators.state_space import StateSpace, System
from ess.operators.transitions import Diagonal, sum_after


class Recurrence(StateSpace):
    """A Recurrence is a linear recurrence with a diagonal transition.

    It computes `s_t = exp(Δ_t log_decay_t) ⊙ s_{t-1} + Δ_t key_t u_t` and `y_t = query_t · s_t + skip u_t`.

    Args:
        query: Reads the state, of size N. It broadcasts to (B, G, L, N), so give it size 1 along shared axes.
        key: Writes to the state. It broadcasts as `query` does.
        log_decay: The logarithm of the state's decay, at most 0. It broadcasts as `query` does.
        step: Δ, (B, G, L). None is 1.
        skip: The weight of the skip connection, (G,), or None.
        causal: With False the same features are scanned both ways, and the diagonal counts once.
        mask: (B, L) bool, True on real tokens. A masked position writes and reads nothing, and still decays the state.
    """

    is_diagonal = True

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
        self.query, self.key, self.log_decay, self.step = query, key, log_decay, step
        features = {"query": query, "key": key, "log_decay": log_decay}
        self._set_up(features | ({} if step is None else {"step": step.unsqueeze(-1)}), skip, causal, mask)

    def system(self) -> System:
        key, log_decay = self.key, self.log_decay
        if self.step is not None:
            key, log_decay = key * self.step[..., None], log_decay * self.step[..., None]
        return System(self._at_real(self.query), self._at_real(key), Diagonal(self._decays(log_decay)))

    def _lower_block(self, system: System, rows: slice, columns: slice) -> Tensor:
        """Build a block of `T[i, j] = Σ_n query[i, n] key[j, n] exp(Σ_{j < t ≤ i} log_decay[t, n])`.

        The sums start afresh for each column, since a difference of long sums loses the weak decays.
        """
        assert isinstance(system.transition, Diagonal)
        query, key, log_decay = system.read[:, :, rows], system.write[:, :, columns], system.transition.log_decay
        first, (_, j) = min(rows.start, columns.stop), indices(rows, columns, query.device)
        after_column = torch.arange(first, rows.stop, device=query.device)[:, None] > j
        lead = sum_after(log_decay[:, :, columns.start : first])  # the part before the block's rows
        lead = torch.nn.functional.pad(lead, (0, 0, 0, len(j) - lead.shape[2]))  # (B, G, columns, N or 1)

        def decay(n: int) -> Tensor:
            sums = torch.where(after_column, log_decay[:, :, first : rows.stop, n, None], 0).cumsum(2)
            return (sums[:, :, rows.start - first :] + lead[:, :, None, :, n]).exp()

        if log_decay.shape[-1] == 1:
            dtype = torch.promote_types(query.dtype, key.dtype)
            return query.to(dtype) @ key.to(dtype).mT * decay(0)
        block = query.new_zeros(())
        for n in range(log_decay.shape[-1]):
            block = block + query[..., n, None] * key[..., None, :, n] * decay(n)
        return block


class SelectiveScan(Recurrence):
    """A SelectiveScan is Mamba's recurrence.

    The channels share `B` and `C`, (B, L, N), and have their own `A`, (G, N), and their own steps.
    """

    step: Tensor

    def __init__(
        self, step: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, *, causal: bool, mask: Tensor | None
    ) -> None:
        super().__init__(C[:, None], B[:, None], A[None, :, None], step=step, skip=D, causal=causal, mask=mask)
