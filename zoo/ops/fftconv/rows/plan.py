"""How a transform is cut into matrix products, and the constant matrices that it needs."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.constants import device_constant

LINEAR_MODES = ("causal", "bidirectional")
MAX_PARTS = 64

# A warp holds 16 whole rows of each matrix, so only narrow tiles stay in registers.
HALF_TILES = ((16, 16), (32, 16), (64, 16), (128, 16), (128, 32))
SINGLE_TILES = ((16, 16), (32, 16), (64, 16), (64, 32))


class Plan(NamedTuple):
    parts: int
    rows: int
    cols: int
    tile: tuple[int, int]  # rows and cols, padded

    @property
    def size(self) -> int:
        return self.parts * self.rows * self.cols


class Dft(NamedTuple):
    """A kernel's view of one level of a plan. The outer level has no `across`."""

    rows: int
    cols: int
    down: Tensor  # F₁
    twiddles: Tensor  # W, (2, rows, cols)
    across: Tensor | None  # F₂


def padded(factor: int) -> int:
    """Tensor cores take powers of two from 16 up."""
    return max(16, 1 << (factor - 1).bit_length())


def octave(length: int) -> int:
    """The power of two whose tile a linear convolution of this length takes."""
    return max(256, padded(length))


@lru_cache(maxsize=1024)
def plan_for(kind: str, length: int, dtype: torch.dtype) -> Plan | None:
    """The cheapest plan. There is none where the transform's size must be `length` and has no small factors."""
    if kind in LINEAR_MODES:
        plans = [Plan(-(-octave(length) // math.prod(tile)), *tile, tile) for tile in _tiles(dtype)]
    else:
        divisors = [n for n in range(1, HALF_TILES[-1][0] + 1) if length % n == 0]
        plans = [
            Plan(length // (rows * cols), rows, cols, tile)
            for tile in _tiles(dtype)
            for rows, cols in product(divisors, divisors)
            if rows <= tile[0] and cols <= tile[1] and length % (rows * cols) == 0
        ]

    def cost(plan: Plan) -> tuple[int, ...]:
        spills = plan.tile[1] > 16 and (dtype == torch.float32 or plan.parts > 1)
        inner = plan.parts * math.prod(plan.tile) * sum(plan.tile)
        return spills, plan.parts > 1, inner + padded(plan.parts) ** 2 * plan.rows * plan.cols, -plan.cols

    best = min((plan for plan in plans if plan.parts <= MAX_PARTS), key=cost, default=None)
    return best and best._replace(parts=-(-length // (best.rows * best.cols)))


def _tiles(dtype: torch.dtype) -> tuple[tuple[int, int], ...]:
    return SINGLE_TILES if dtype == torch.float32 else HALF_TILES


@device_constant
def levels(device: torch.device, kind: str, plan: Plan, dtype: torch.dtype) -> tuple[Dft | None, Dft]:
    """The outer level, if the plan has one, and the inner. The matrices have `dtype`."""
    time_shift, bin_shift = 0.25 * (kind == "dct"), 0.25 * (kind in LINEAR_MODES)

    def level(rows: int, cols: int, bin_shift: float, down_side: int, across_side: int | None) -> Dft:
        i, j = (torch.arange(count, dtype=torch.float64, device="cpu") for count in (rows, cols))
        down = _planes(_roots(i + bin_shift, i, rows), down_side).to(device, dtype)
        twiddles = _roots(i + bin_shift, j + time_shift, rows * cols)
        across = _planes(_roots(j + time_shift, j, cols), across_side).to(device, dtype) if across_side else None
        return Dft(rows, cols, down, torch.stack([twiddles.real, twiddles.imag]).to(device, torch.float32), across)

    if plan.parts == 1:
        return None, level(plan.rows, plan.cols, bin_shift, *plan.tile)
    outer = level(plan.parts, plan.rows * plan.cols, bin_shift, padded(plan.parts), None)
    return outer, level(plan.rows, plan.cols, 0, *plan.tile)


def _roots(left: Tensor, right: Tensor, size: int) -> Tensor:
    return torch.exp(-2j * math.pi / size * torch.outer(left, right))


def _planes(matrix: Tensor, side: int) -> Tensor:
    """Real part, imaginary part and its negative, of the matrix and then of its adjoint: (6, side, side)."""
    planes = [plane for m in (matrix, matrix.mH.resolve_conj()) for plane in (m.real, m.imag, -m.imag)]
    return F.pad(torch.stack(planes), (0, side - len(matrix)) * 2)
