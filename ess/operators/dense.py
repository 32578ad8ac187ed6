"""Define the operators that have no structure across positions: plain matrices, attention and the identity."""

from numbers import Integral

import torch
from torch import Tensor

from ess.operators.base import Direction, Operator, indices


class Dense(Operator):
    """A Dense wraps any matrix as an operator.

    Args:
        matrix: (B, G, L, L). One with fewer leading axes gets axes of size 1.
        state_size: The TSS, if a recurrence with a state of that size computes it. None counts the tokens.
        mask: (B, L) bool, True on real tokens.
    """

    def __init__(self, matrix: Tensor, *, state_size: int | None = None, mask: Tensor | None = None) -> None:
        if not 2 <= matrix.ndim <= 4 or matrix.shape[-1] != matrix.shape[-2]:
            raise ValueError(f"matrix must be (B, G, L, L), not {tuple(matrix.shape)}.")
        if state_size is not None:
            if not isinstance(state_size, Integral) or state_size < 1:
                raise ValueError(f"state_size must be a positive whole number, not {state_size!r}.")
            self.kind, self.state_size = "recurrence", int(state_size)
        self.matrix = matrix[(None,) * (4 - matrix.ndim)]
        super().__init__(*self.matrix.shape[:3], causal=False, mask=mask)

    def _block(self, rows: slice, columns: slice) -> Tensor:
        return self.matrix[..., rows, columns]


class AttentionWeights(Dense):
    """An AttentionWeights holds an attention layer's weights. `visible`, (B, L, L), says which keys each query sees.

    Its TSS counts the keys that some query across the cut sees, whatever the pattern: a window, or chunks.
    """

    kind = "attention"

    def __init__(self, matrix: Tensor, visible: Tensor, *, mask: Tensor | None) -> None:
        super().__init__(matrix, mask=mask)
        positions = torch.arange(self.length, dtype=torch.int32, device=matrix.device)
        if mask is not None:
            visible = visible & mask[:, :, None] & mask[:, None, :]
        self.last_reader = torch.where(visible, positions[:, None], -1).amax(1, keepdim=True)  # (B, 1, L)
        self.first_reader = torch.where(visible, positions[:, None], self.length).amin(1, keepdim=True)
        self.causal = bool((self.first_reader >= positions).all())
        self.reach = max(int(torch.maximum(self.last_reader - positions, positions - self.first_reader).max()), 0)

    def theoretical_state(self, cuts: Tensor, sources: Tensor, direction: Direction) -> Tensor:
        keys, cuts = torch.arange(self.length), cuts[..., None]
        if direction == "forward":
            return ((keys < cuts) & (self.last_reader.cpu() >= cuts)).sum(-1)
        return ((keys >= cuts) & (self.first_reader.cpu() < cuts)).sum(-1)


class Identity(Operator):
    """An Identity leaves `values`, (B, G, L, P), as they are."""

    reach = 0

    def __init__(self, values: Tensor, *, mask: Tensor | None = None) -> None:
        self.one = values.new_ones(1, 1, 1, 1)
        super().__init__(*values.shape[:3], causal=True, mask=mask)

    def _block(self, rows: slice, columns: slice) -> Tensor:
        i, j = indices(rows, columns, self.one.device)
        return self.one * (i == j)


class Softmax(Operator):
    """A Softmax computes the attention weights `softmax(query keyᵀ / √N)` from two (B, G, L, N) tensors.

    With a `window`, a position sees those less than `window` away.
    """

    kind = "attention"

    def __init__(
        self, query: Tensor, key: Tensor, *, causal: bool, window: int | None = None, mask: Tensor | None = None
    ) -> None:
        self.query, self.key, self.window = query, key, window
        self.reach = None if window is None else window - 1
        super().__init__(*query.shape[:3], causal=causal, mask=mask)

    def attn_mask(self, rows: slice) -> Tensor:
        """Return which keys these rows may see, as (B or 1, 1, rows, L) bool."""
        i, j = indices(rows, slice(0, self.length), self.query.device)
        reach = self.window or self.length
        in_window = ((j > i - reach) & (j <= i if self.causal else j < i + reach))[None, None]
        if self.mask is None:
            return in_window
        return (in_window & self.mask[:, None, None]) | (i == j)  # a row of padding must see something

    def block_footprint(self, rows: int, columns: int) -> int:
        return rows * self.length  # the softmax needs whole rows

    def _block(self, rows: slice, columns: slice) -> Tensor:
        scores = (self.query[:, :, rows] * self.query.shape[-1] ** -0.5) @ self.key.mT
        return torch.where(self.attn_mask(rows), scores, -torch.inf).softmax(-1)[..., columns]
