"""Describe linear recurrences with any transition."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ess.operators.base import Operator, broadcast_shape, indices
from ess.operators.transitions import Matrix, Transition


class System(NamedTuple):
    """A System holds the terms of `s_t = A_t s_{t−1} + write_t u_t` and `y_t = read_t · s_t`.

    Its tensors have all L positions, and any mask is already applied.
    """

    read: Tensor  # (B or 1, G or 1, L, N)
    write: Tensor
    transition: Transition

    def flipped(self) -> "System":
        return System(self.read.flip(2), self.write.flip(2), self.transition.map(lambda tensor: tensor.flip(2)))

    def scan(self, values: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Scan `values`, (B, G, L, P), a position at a time. Return the outputs and the last state, (B, G, N, P)."""
        values = values.to(torch.promote_types(torch.promote_types(values.dtype, self.write.dtype), torch.float32))
        state, outputs = values.new_zeros(self.write.shape[-1], 1) if state is None else state, []
        for t in range(values.shape[2]):
            state = self.transition.at(t).apply(state) + self.write[:, :, t, :, None] * values[:, :, t, None]
            outputs.append((self.read[:, :, t, :, None] * state).sum(-2))
        return torch.stack(outputs, dim=2), state


class StateSpace(Operator):
    """A StateSpace is a linear recurrence with any transition matrix.

    It computes `s_t = transition_t s_{t−1} + write_t u_t` and `y_t = read_t · s_t + skip u_t`.

    Args:
        read: Reads the state, of size N. It broadcasts to (B, G, L, N), so give it size 1 along shared axes.
        write: Writes to the state. It broadcasts as `read` does.
        transition: Carries the state to the next position. It broadcasts to (B, G, L, N, N).
        skip: The weight of the skip connection, (G,), or None.
        causal: With False the same features are scanned both ways, and the diagonal counts once.
        mask: (B, L) bool, True on real tokens. A masked position writes and reads nothing.
    """

    kind = "recurrence"
    state_size: int
    is_diagonal = False
    min_log_decay: float | None = None  # for one position, where the layer bounds it

    def __init__(
        self,
        read: Tensor,
        write: Tensor,
        transition: Tensor,
        *,
        skip: Tensor | None = None,
        causal: bool = True,
        mask: Tensor | None = None,
    ) -> None:
        if transition.ndim != 5 or transition.shape[-1] != transition.shape[-2]:
            raise ValueError(f"transition must be (B, G, L, N, N), not {tuple(transition.shape)}.")
        dtype = torch.promote_types(torch.promote_types(read.dtype, write.dtype), transition.dtype)  # it may be complex
        self.read, self.write, self.transition = read.to(dtype), write.to(dtype), transition.to(dtype)
        self._set_up({"read": read, "write": write, "transition": transition[..., 0]}, skip, causal, mask)

    def system(self) -> System:
        """Return the recurrence as a System, which is the form that scans and spectra are computed from.

        A subclass with a cheaper transition overrides this.
        """
        matrix = self.transition.expand(-1, -1, self.length, -1, -1)
        if self.mask is not None:
            matrix = torch.where(self.mask[:, None, :, None, None] | matrix.isfinite(), matrix, 0)
        return System(self._at_real(self.read), self._at_real(self.write), Matrix(matrix))

    def span(self, positions: slice) -> Self:
        """Return the same recurrence over some of its positions, starting from an empty state."""
        part = self.map(lambda t: t[:, :, positions] if t.ndim > 2 and t.shape[2] > 1 else t)
        part.length = len(range(self.length)[positions])
        return part._resized(self.batch, self.groups, None if self.mask is None else self.mask[:, positions])

    def apply(self, values: Tensor) -> Tensor:
        values = values if self.mask is None else torch.where(self.mask[:, None, :, None], values, 0)
        system = self.system()
        later = None if self.causal else system.flipped().scan(values.flip(2))[0].flip(2)
        return self.combine(system.scan(values)[0], later, system, values)

    def combine(self, earlier: Tensor, later: Tensor | None, system: System, values: Tensor) -> Tensor:
        """Add up the scans of both directions and the skip term. Both scans include the diagonal, which counts once."""
        y = earlier
        if later is not None:
            y = y + later - (system.read.to(y.dtype) * system.write).sum(-1, keepdim=True) * values
        return y if self.skip is None else y + self.skip[..., None, None] * values

    def _set_up(self, features: dict[str, Tensor], skip: Tensor | None, causal: bool, mask: Tensor | None) -> None:
        shapes: dict[str, tuple[int, ...]] = {name: tensor.shape for name, tensor in features.items()}
        if any(len(shape) != 4 for shape in shapes.values()):
            raise ValueError(f"{', '.join(shapes)} must be (B, G, L, N), not {list(map(tuple, shapes.values()))}.")
        if skip is not None:
            shapes["skip"] = (1, skip.shape[0], 1, 1)
        batch, groups, length, self.state_size = broadcast_shape(**shapes)
        self.skip = None if skip is None else skip[None]  # (1, G)
        Operator.__init__(self, batch, groups, length, causal=causal, mask=mask)

    def _at_real(self, features: Tensor) -> Tensor:
        """Zero the features at masked positions, and expand them to all L positions and N entries."""
        if self.mask is not None:
            features = torch.where(self.mask[:, None, :, None], features, 0)
        return features.expand(-1, -1, self.length, self.state_size)

    def _decays(self, log_decay: Tensor) -> Tensor:
        """Expand the log-decays to all L positions. A masked position still decays the state, unless it holds NaN."""
        if self.mask is not None:
            log_decay = torch.where(self.mask[:, None, :, None] | ~log_decay.isnan(), log_decay, 0)
        return log_decay.expand(-1, -1, self.length, -1)

    def _block(self, rows: slice, columns: slice) -> Tensor:
        system, (i, j) = self.system(), indices(rows, columns, self.device)
        block = torch.where(i >= j, self._lower_block(system, rows, columns), 0)
        if not self.causal:
            mirrored = (slice(self.length - part.stop, self.length - part.start) for part in (rows, columns))
            block = torch.where(i < j, self._lower_block(system.flipped(), *mirrored).flip(-2, -1), block)
        return block if self.skip is None else block + self.skip[..., None, None] * (i == j)

    def _lower_block(self, system: System, rows: slice, columns: slice) -> Tensor:
        """Build a block of the forward scan's matrix. The caller ignores what lies above the diagonal."""
        impulses = torch.eq(*indices(slice(0, max(rows.stop, 1)), columns, self.device))
        return system.scan(impulses.expand(self.batch, self.groups, -1, -1))[0][:, :, rows]
