"""Factor the DFT into a product of sparse complex matrices.

`X[k] = z(x_k) / √N` for the polynomial `z(x) = Σ z[n] xⁿ`, at `x_k = exp(−2πi (k + shift) / N)`. A factor of radix r
reduces each polynomial of length n to r remainders of length n / r, one for each value that `x^(n/r)` takes. The last
remainders have length 1, and are the bins.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = -(2**30)  # the position of a number that is zero, or is not wanted


class Factor(NamedTuple):
    """A Factor is one sparse matrix, stored as a small dense matrix for each group of positions.

    Consecutive groups share a matrix. A complex number has two positions: its real and its imaginary part.
    """

    matrices: Tensor  # (M, outputs, inputs)
    sources: Tensor  # (groups, inputs, 2)
    targets: Tensor  # (groups, outputs, 2)

    def adjoint(self) -> "Factor":
        return Factor(self.matrices.mH.resolve_conj(), self.targets, self.sources)


def factorize(
    radices: Sequence[int], places: Tensor, *, shift: float = 0, half: bool = False
) -> tuple[list[Factor], Tensor]:
    """Return the DFT's factors, and the bin of each output of the last. `places`, (N, 2), says where the input lies.

    With `half`, the input is real, and of two remainders that are each other's conjugates only one is kept.
    """
    factors: list[Factor] = []
    device, done = places.device, 1
    places, bins = places[None], torch.zeros(1, 1, dtype=torch.int64, device=device)
    for radix in radices:
        is_halved = half and not factors
        digits = torch.arange(radix // 2 + 1 if is_halved else radix, device=device)
        bins = bins.reshape(-1, 1) + done * digits  # (polynomials, remainders)
        done *= radix
        turns = (bins[..., None].double() + shift) * torch.arange(radix, device=device) / done
        is_kept = torch.ones(*bins.shape, places.shape[1] // radix, 2, dtype=torch.bool, device=device)
        if is_halved:
            is_kept[0, 2 * digits % radix == 0, :, 1] = False  # these remainders are real
        remainders = torch.where(is_kept, is_kept.flatten().cumsum(0).view_as(is_kept) - 1, ABSENT)
        sources = places.unflatten(1, (radix, -1))
        factors.append(Factor(rotation(turns) / math.sqrt(radix), _by_group(sources), _by_group(remainders)))
        places = remainders.flatten(0, 1)
    return factors, bins


def factorize_by_chirp(radices: Sequence[int], places: Tensor) -> tuple[list[Factor], Tensor]:
    """Factor the DFT for bins 0 … L / 2 at any length L, as a convolution on a circle of at least 1.5 L points.

    Bluestein (1970): `nk = (n² + k² − (k − n)²) / 2`. The chirps on both sides fold into the outer factors.
    The results are like those of `factorize`.
    """
    length, size, device = len(places), math.prod(radices), places.device
    n = torch.arange(size, device=device)

    def chirp(index: Tensor) -> Tensor:
        return rotation((index.square() % (2 * length)).double() / (2 * length))

    (first, *middle, last), bins = factorize(radices, torch.cat([places, places.new_full((size - length, 2), ABSENT)]))
    gains = torch.fft.fft(chirp(torch.where(n <= length // 2, n, n - size)).conj())[bins]
    convolve = Factor(last.matrices.mH @ (gains[..., None] * last.matrices), last.sources, last.sources)
    index = n.view(radices[0], -1).T  # of each input of the first factor, (groups, radix)
    enter, leave = first._replace(matrices=first.matrices * chirp(index)[:, None]), first.adjoint()
    leave = leave._replace(matrices=leave.matrices * chirp(index)[..., None] / math.sqrt(length))
    return [enter, *middle, convolve, *(factor.adjoint() for factor in reversed(middle)), leave], index


def rotation(turns: Tensor) -> Tensor:
    """Return `exp(−2πi turns)`."""
    return torch.polar(torch.ones_like(turns), -2 * math.pi * turns)


def _by_group(places: Tensor) -> Tensor:
    """Group the places that one matrix mixes: (polynomials, radix, rest, 2) -> (polynomials · rest, radix, 2)."""
    return places.transpose(1, 2).flatten(0, 1)
