"""Compute taps that are sums of damped oscillations, as those of a diagonal state-space model are."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.precision import no_autocast

BLOCK = 128


def powers(rates: Tensor, positions: Tensor) -> Tensor:
    """Return `exp(rate · n)` for each rate and position: (..., M) and (n,) -> (..., M, n)."""
    return torch.exp(rates[..., None] * positions)


def blocked_taps(
    outer: Callable[[Tensor], Tensor], inner: Callable[[Tensor], Tensor], length: int, device: torch.device
) -> Tensor:
    """Return the taps `h[start + offset] = Re Σ_m outer(start)_m inner(offset)_m`, (..., length).

    Both functions take positions, (n,), to factors, (..., M, n). The taps are then one matrix product, and no number
    is held per factor and position.
    """
    # The root of the length needs the fewest factors, but would tie a traced graph to one length.
    block = BLOCK if torch.compiler.is_compiling() else max(math.isqrt(length), 1)
    # An export would tie itself to whether there is one block, and to whether the last is full.
    is_exporting = torch.compiler.is_exporting()
    starts = torch.arange(0, length + 2 * block if is_exporting else length, block, device=device)
    with no_autocast(device):
        taps = (outer(starts).mT @ inner(torch.arange(block, device=device))).real.flatten(-2)
    return taps[..., torch.arange(length, device=device)] if is_exporting else taps[..., :length]


def modal_taps(rates: Tensor, residues: Tensor, length: int) -> Tensor:
    """Return the taps `h[n] = 2 Re Σ_m residues_m exp(rates_m n)`: complex (..., M) -> (..., length)."""
    inner = partial(powers, rates)
    return blocked_taps(lambda starts: 2 * residues[..., None] * inner(starts), inner, length, rates.device)


def modal_sums(rates: Tensor, u: Tensor) -> Tensor:
    """Return `Σ_n exp(rates_m (L − 1 − n)) u[n]`, the state after `u`: (..., M) and (..., L) -> (..., M)."""
    blocks = F.pad(u.flip(-1), (0, -u.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))  # the latest first
    inner = powers(rates, torch.arange(BLOCK, device=u.device)) @ blocks.mT.to(rates.dtype)  # (..., M, blocks)
    return (inner * powers(rates, torch.arange(blocks.shape[-2], device=u.device) * BLOCK)).sum(-1)
