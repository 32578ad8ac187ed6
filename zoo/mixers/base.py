"""The contract that every mixer keeps."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ess import Realization
from zoo.errors import InputError, check_positive
from zoo.mixers.apply import apply_operator
from zoo.ops.backends import Backend

SEQ_LEN = 1024


class Mixer(nn.Module):
    """The base of all mixers. A subclass needs only `forward(x)`, from (B, L, D) to (B, L, D).

    `seq_len` sets the time scale of implicit filters, and is no limit. To serve padded batches,
    `forward` also takes `mask`: (B, L) bool, True on real tokens.
    """

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True) -> None:
        super().__init__()
        check_positive(dim=dim, seq_len=seq_len)
        self.dim, self.seq_len, self.causal = dim, seq_len, causal

    def extra_repr(self) -> str:
        return f"dim={self.dim}, seq_len={self.seq_len}, causal={self.causal}"


class StructuredMixer(Mixer, ABC):
    """A mixer that only describes its operators, so that the computed and the audited matrix are one."""

    backend: Backend = "auto"

    @abstractmethod
    def _featurize(self, x: Tensor, mask: Tensor | None) -> Realization:
        """`x` is zero where masked. The operators take the mask, and drop those values themselves."""

    def _entries_kept(self, state_size: int) -> dict[str, Any]:
        """For each weight whose shape depends on the state size, the index of what a smaller state starts from."""
        return {}

    def realize(self, x: Tensor, mask: Tensor | None = None) -> Realization:
        """The operators, values and readout that make up `forward`."""
        self._check_input(x, mask)
        found = self._featurize(keep(x, mask), mask)
        return Realization(found.branches, lambda mixed: keep(found.readout(mixed), mask))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, L, D) -> (B, L, D), zero where `mask` is False."""
        found = self.realize(x, mask)
        return found.readout({name: apply_operator(*branch, self.backend) for name, branch in found.branches.items()})

    def _check_input(self, x: Tensor, mask: Tensor | None) -> None:
        if x.ndim != 3 or x.shape[2] != self.dim or x.shape[1] == 0 or x.shape[0] == 0:
            raise InputError(f"x must be (batch, length, {self.dim}) and not empty, not {tuple(x.shape)}.")
        check_mask(x, mask)


def check_mask(x: Tensor, mask: Tensor | None) -> None:
    if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:2]):
        raise InputError(
            f"mask must be a bool tensor of shape {tuple(x.shape[:2])}, True on real tokens, "
            f"not {mask.dtype} {tuple(mask.shape)}."
        )


def keep(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked positions of (B, L, D). It selects, since NaN times zero is NaN."""
    return x if mask is None else torch.where(mask[..., None], x, 0)


def per_channel(x: Tensor) -> Tensor:
    """(B, L, D) as the values of D operators, (B, D, L, 1)."""
    return x.mT[..., None]


def join_channels(*branches: Tensor) -> Tensor:
    """The sum of the branches, each (B, D, L, 1), as (B, L, D)."""
    first, *others = (branch.squeeze(-1).mT for branch in branches)
    return sum(others, first)


def project(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply a projection to the result of an operator, which may have a wider dtype."""
    return linear(x.to(linear.weight.dtype))
