"""Define the transitions `A_t` of linear recurrences.

Their tensors start with (B or 1, G or 1, L), or with whatever `map` has made of those axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


class Transition(ABC):
    @abstractmethod
    def apply(self, states: Tensor) -> Tensor:
        """Compute `A @ states`, for states of (..., N, P) with the same leading axes as the transition."""

    @abstractmethod
    def transposed(self) -> Self: ...

    @abstractmethod
    def distance_from_identity(self, size: int) -> Tensor:
        """Return the Frobenius norm of `A − I`, for a state of that size."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        this: Any = self
        return replace(this, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def at(self, position: int, axis: int = 2) -> Self:
        return self.map(lambda tensor: tensor.select(axis, position))

    def over_stretches(self, rows: Tensor, is_real: Tensor) -> tuple[Tensor, "Transition"]:
        """Carry each row to the end of its stretch. Return those rows, and the product of each stretch's transitions.

        A stretch is n consecutive positions. The leading axes are (B, G, stretches, n), and `rows` ends with N.
        Positions where `is_real`, (stretches, n), is False are passed over.
        """
        backward, moved = self.transposed(), []
        product = torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)  # transposed, of the later positions
        product = product.expand(*rows.shape[:3], -1, -1)
        for position in reversed(range(rows.shape[3])):
            moved.append(rows[:, :, :, position, None] @ product)
            product = torch.where(is_real[:, position, None, None], backward.at(position, 3).apply(product), product)
        return torch.cat(moved[::-1], dim=3), Matrix(product.mT)


@dataclass(frozen=True, eq=False)
class Matrix(Transition):
    matrix: Tensor  # (..., N, N)

    def apply(self, states: Tensor) -> Tensor:
        return self.matrix.to(states.dtype) @ states

    def transposed(self) -> "Matrix":
        return Matrix(self.matrix.mT)

    def distance_from_identity(self, size: int) -> Tensor:
        return torch.linalg.matrix_norm(self.matrix - torch.eye(size, device=self.matrix.device))


@dataclass(frozen=True, eq=False)
class Diagonal(Transition):
    """A Diagonal is the transition `diag(exp(log_decay))`."""

    log_decay: Tensor  # (..., N or 1)

    def apply(self, states: Tensor) -> Tensor:
        return self.log_decay.exp()[..., None] * states

    def transposed(self) -> Self:
        return self

    def distance_from_identity(self, size: int) -> Tensor:
        copies = size / self.log_decay.shape[-1]  # a scalar decay stands for N equal ones
        return copies**0.5 * torch.linalg.vector_norm(self.log_decay.expm1(), dim=-1)

    def over_stretches(self, rows: Tensor, is_real: Tensor) -> tuple[Tensor, Transition]:
        log_decay = torch.where(is_real[..., None], self.log_decay, 0)
        return rows * sum_after(log_decay).exp(), Diagonal(log_decay.sum(3))


@dataclass(frozen=True, eq=False)
class Householder(Transition):
    """A Householder is the transition of a delta rule, `(I − β key keyᵀ) diag(exp(log_decay))`."""

    key: Tensor  # (..., N)
    beta: Tensor  # (..., 1)
    log_decay: Tensor  # (..., N or 1)
    is_transposed: bool = False

    def apply(self, states: Tensor) -> Tensor:
        decay, key = self.log_decay.exp()[..., None], self.key[..., None]
        states = states if self.is_transposed else decay * states
        states = states - self.beta[..., None] * key * (key * states).sum(-2, keepdim=True)
        return decay * states if self.is_transposed else states

    def transposed(self) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def distance_from_identity(self, size: int) -> Tensor:
        # With a = exp(log_decay), A − I = diag(a − 1) − β key (a ⊙ key)ᵀ.
        shrink, column, row = self.log_decay.expm1(), self.beta * self.key, self.log_decay.exp() * self.key
        on_diagonal = (shrink * (shrink - 2 * column * row)).sum(-1)
        return (on_diagonal + column.square().sum(-1) * row.square().sum(-1)).clamp(min=1e-24).sqrt()


def sum_after(terms: Tensor) -> Tensor:
    """Return the sum of the later terms at each position. Positions lie on the axis before the last."""
    later = torch.cat([terms[..., 1:, :], torch.zeros_like(terms[..., :1, :])], dim=-2)
    return later.flip(-2).cumsum(-2).flip(-2)
