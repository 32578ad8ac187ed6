"""Estimate the ESS of a block that is too large to build, from its products with vectors.

Entropy-ESS needs only `Σσ` and `Σσ ln σ`. Subspace iteration finds the top of the spectrum. For the rest,
Golub–Kahan steps from random probes give quadrature rules: a few weighted nodes that stand for all the
values. The Gauss rule overstates both sums' tails, badly so for a filter that decays quickly, and no spread
over probes shows that. The Gauss–Radau rule with a node at 0 understates them. So the two bracket the
bias. The estimate is their midpoint, and rank, steps and probes grow until the stated error is small.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

STEPS_BETWEEN_CHECKS = 16
BYTES_PER_RANK_AND_POSITION = 48


@dataclass(frozen=True)
class Effort:
    """An Effort says how far an estimate goes: round by round, until its relative error is under `target`."""

    target: float = 0.025
    rounds: tuple[tuple[int, int], ...] = ((16, 32), (64, 48), (160, 96), (384, 128), (768, 192))  # (rank, most steps)
    probes: int = 16  # at once
    most_probes: int = 64

    def most_products(self) -> int:
        """Count the products with the block if every round is needed, with the first probes alone."""
        return 2 * self.rounds[-1][0] + sum(3 * rank + 2 * self.probes * steps for rank, steps in self.rounds)


class LinearMap(Protocol):
    """A LinearMap is a block that is known only by its products. Vectors are float64 rows: (count, size)."""

    height: int
    width: int
    device: torch.device

    def apply(self, vectors: Tensor, *, transposed: bool = False) -> Tensor: ...


@dataclass(frozen=True)
class Estimate:
    """An Estimate holds a block's estimated ESS and its errors.

    The errors are absolute: the bracket on the bias, plus two standard errors over probes.
    """

    entropy: float
    entropy_error: float
    tolerance: list[float]
    tolerance_error: list[float]
    top: Tensor  # the largest singular values


@dataclass(frozen=True)
class Rules:
    """A Rules holds quadrature nodes and weights, (2, probes, nodes): the Gauss rule, then the Gauss–Radau rule."""

    nodes: Tensor
    weights: Tensor

    def joined(self, other: "Rules") -> "Rules":
        def both(first: Tensor, second: Tensor) -> Tensor:
            most = max(first.shape[-1], second.shape[-1])
            return torch.cat([F.pad(part, (0, most - part.shape[-1])) for part in (first, second)], dim=1)

        return Rules(both(self.nodes, other.nodes), both(self.weights, other.weights))


def estimate(
    block: LinearMap,
    tols: Sequence[float],
    relative: bool,
    *,
    seed: int,
    memory: int,
    effort: Effort,
    floor: float = 0.0,
) -> Estimate:
    """Estimate a block's ESS, with more work until the relative error is under the effort's target.

    Singular values under `floor` cannot be told from the products' own error. They count as 0, and what they would
    change is added to the stated error.
    """
    solver, target = _Solver(block, seed, effort.probes), effort.target
    most_rank = min(max(memory // (BYTES_PER_RANK_AND_POSITION * (block.height + block.width)), 1), solver.size)
    for rank, steps in effort.rounds:
        solver.deflate(min(rank, most_rank))
        rules = solver.quadrature(steps, until=lambda rules: solver.entropy(rules, floor)[1] < target / 3)
        entropy, bias, noise = solver.entropy(rules, floor)
        # More probes help only where the noise, once they are all drawn, would leave room for the bias.
        while bias + noise > target > bias + noise * (rules.nodes.shape[1] / effort.most_probes) ** 0.5:
            rules = rules.joined(solver.quadrature(rules.nodes.shape[-1]))
            entropy, bias, noise = solver.entropy(rules, floor)
        if bias + noise <= target or rank >= most_rank:
            break
    error = entropy * (bias + noise) + abs(solver.entropy(rules, 0.0)[0] - entropy)
    counts = [solver.count_above(rules, tol * float(solver.top[0]) if relative else tol) for tol in tols]
    return Estimate(entropy, error, [c for c, _ in counts], [e for _, e in counts], solver.top)


class _Solver:
    def __init__(self, block: LinearMap, seed: int, probes: int) -> None:
        self.block, self.probes = block, probes
        self.is_wide = block.width > block.height  # probes live on the shorter side
        self.size = min(block.height, block.width)
        self.generator = torch.Generator().manual_seed(seed)
        self.basis = self._signs(0)  # (rank, size), orthonormal

    def deflate(self, rank: int) -> None:
        """Grow the basis toward the top singular vectors."""
        fresh = self._inward(self._outward(self._off_basis(self._signs(rank - len(self.basis)))))
        basis = torch.linalg.qr(torch.cat([self.basis, fresh]).T).Q.T
        left = torch.linalg.qr(self._outward(basis).T).Q.T
        right, triangle = torch.linalg.qr(self._inward(left).T)
        self.basis = right.T.contiguous()
        self.top = torch.linalg.svdvals(self._outward(self.basis).T)
        # Splitting along a basis that is not exact overstates Σσ, by less than the last half-step gained.
        self.split_error = float(self.top.sum() - torch.linalg.svdvals(triangle).sum()) / 2

    def quadrature(self, steps: int, until: Callable[[Rules], bool] = lambda _: False) -> Rules:
        """Return quadrature rules for the singular values that the basis leaves out."""
        v, _ = _normalised(self._off_basis(self._signs(self.probes)))
        u, beta = v.new_zeros(self.probes, 1), v.new_zeros(self.probes, 1)
        alphas, betas = [], []
        for step in range(1, steps + 1):
            u, alpha = _normalised(self._outward(v) - beta * u)
            v, beta = _normalised(self._off_basis(self._inward(u) - alpha * v))
            alphas.append(alpha)
            betas.append(beta)
            if step % STEPS_BETWEEN_CHECKS == 0 or step in (1, steps):  # one is enough if the basis holds it all
                rules = _rules(torch.cat(alphas, 1), torch.cat(betas, 1), self.size - len(self.basis))
                if until(rules):
                    break
        return rules

    def entropy(self, rules: Rules, floor: float) -> tuple[float, float, float]:
        """Return the entropy-ESS, and the relative bounds on its bias and its noise."""
        if not self.top[0] > floor:
            return 0.0, 0.0, 0.0
        top, nodes = (torch.where(values > floor, values / self.top[0], 0) for values in (self.top, rules.nodes))
        total = top.sum() + (rules.weights * nodes).sum(-1)  # (2, probes)
        spread = torch.special.entr(top).sum() + (rules.weights * torch.special.entr(nodes)).sum(-1)
        bounds = total.mean(1).log() + spread.mean(1) / total.mean(1)
        per_probe = total.mean(0).log() + spread.mean(0) / total.mean(0)
        bias = (bounds[0] - bounds[1]).abs() / 2 + abs(self.split_error) / self.top[0] / total.mean()
        return float(bounds.mean().exp()), float(bias), _twice_standard_error(per_probe)

    def count_above(self, rules: Rules, tol: float) -> tuple[float, float]:
        """Estimate how many values exceed `tol`, and the error. The nodes next to `tol` could lie on either side."""
        above = (rules.nodes > tol) & (rules.weights > 1e-6)  # round-off brings back weightless copies of the top
        counts = (rules.weights * above).sum(-1).mean(0)
        last_above = above & (above.flip(-1).cumsum(-1).flip(-1) == 1)
        doubtful = (rules.weights * (last_above | F.pad(last_above, (1, -1)))).amax(-1).amin(0).mean()
        return float((self.top > tol).sum() + counts.mean()), float(doubtful) + _twice_standard_error(counts)

    def _outward(self, vectors: Tensor) -> Tensor:
        return self.block.apply(vectors, transposed=self.is_wide)

    def _inward(self, vectors: Tensor) -> Tensor:
        return self.block.apply(vectors, transposed=not self.is_wide)

    def _off_basis(self, vectors: Tensor) -> Tensor:
        return vectors - (vectors @ self.basis.T) @ self.basis

    def _signs(self, count: int) -> Tensor:
        bits = torch.randint(2, (count, self.size), generator=self.generator, dtype=torch.float64)
        return (2 * bits - 1).to(self.block.device)


def _rules(alphas: Tensor, betas: Tensor, count: int) -> Rules:
    """Build both rules from the upper bidiagonal matrix: square for Gauss, and with one more column for Gauss–Radau."""
    radau = torch.diag_embed(F.pad(alphas, (0, 1))) + torch.diag_embed(betas, offset=1)
    gauss = F.pad(radau[:, :-1, :-1], (0, 1, 0, 1))
    _, nodes, right = torch.linalg.svd(torch.stack([gauss, radau]))
    return Rules(nodes, right[..., 0].square() * count)


def _normalised(vectors: Tensor) -> tuple[Tensor, Tensor]:
    norms = vectors.norm(dim=1, keepdim=True)
    return vectors / norms.clamp(min=1e-300), norms


def _twice_standard_error(values: Tensor) -> float:
    return float(2 * values.std() / len(values) ** 0.5)
