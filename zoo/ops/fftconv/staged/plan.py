"""Build the stages of each transform, as real matrices and index tables.

linear convolution   shift ¼ and N ≥ L. Then `x^N = −i`, so what wraps around is imaginary and is dropped,
                     and the taps of the future go in the imaginary part
dft                  N = L. Bins are pairs of rows, scaled so that the whole is orthonormal
dct                  the dft of the even samples and then the odd ones reversed, turned (Makhoul, 1980)
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.constants import device_constant
from zoo.ops.fftconv.staged.factors import ABSENT, Factor, factorize, factorize_by_chirp, rotation
from zoo.ops.launching import cdiv, next_power_of_2

MAX_LENGTH = 2**18
MIN_RADIX, MAX_LAST_RADIX, MAX_MIDDLE_RADIX = 4, 32, 64
MAX_FIRST_RADIX = 512  # in real outputs. Beyond it, the products would cost more than another trip to memory
DENSE_LENGTH, MAX_DENSE_LENGTH = 256, 1100  # one matrix is best up to the first, and beats a chirp up to the second
BLOCK = 64


class Stage(NamedTuple):
    """A Stage computes `y[targets[g]] = matrix @ x[sources[g]]` for each group g. Consecutive groups share a matrix."""

    matrices: Tensor | None  # (M, outputs, inputs), or None for the identity
    errors: Tensor | None  # what rounding took from the matrices
    sources: Tensor  # (groups, inputs)
    targets: Tensor  # (groups, outputs)
    length: int  # of y


class Plan(NamedTuple):
    stages: tuple[Stage, ...]  # the whole transform
    outer: tuple[Stage, ...]  # those of a filter's stages that are launched alone
    inner: Stage  # the one that is fused with the gains. It is square
    gain: float  # on the filter's spectrum
    is_complex: bool  # then the outputs of `inner` are real and imaginary parts in turn

    def without_errors(self) -> "Plan":
        """Return the plan without its rounding corrections, for a filter's backward pass.

        The corrections keep a model from reading the future, which it cannot do through a backward pass.
        """
        *outer, inner = (stage._replace(errors=None) for stage in (*self.outer, self.inner))
        return self._replace(outer=tuple(outer), inner=inner)


class Split(NamedTuple):
    method: str
    radices: tuple[int, ...]


@lru_cache(maxsize=1024)
def split_for(kind: str, length: int) -> Split:
    if kind not in ("dct", "dft"):
        return Split("linear", _radices_from(length))
    if length <= DENSE_LENGTH:
        return Split("dense", (length,))
    lasts = [radix for radix in range(MAX_LAST_RADIX, MIN_RADIX - 1, -1) if length % radix == 0]
    middles = sorted(range(MIN_RADIX, MAX_MIDDLE_RADIX + 1), key=lambda radix: abs(radix - MAX_LAST_RADIX))
    for later in [*((last,) for last in lasts), *((middle, last) for last in lasts for middle in middles)]:
        first, rest = divmod(length, math.prod(later))
        if rest == 0 and MIN_RADIX <= first <= MAX_FIRST_RADIX:
            return Split("factored", (first, *later))
    if length <= MAX_DENSE_LENGTH:
        return Split("dense", (length,))
    size = length + length // 2
    # Its outer factors have a matrix for each group, so a large first radix would cost memory.
    later = (MAX_MIDDLE_RADIX,) if size <= 8192 else (32, 32) if size <= 65_536 else (MAX_MIDDLE_RADIX,) * 2
    return Split("chirp", (cdiv(size, math.prod(later)), *later))


def _radices_from(length: int) -> tuple[int, ...]:
    """Return radices whose product is at least `length`.

    The product is at most an eighth more than it must be, so that lengths share plans.
    """
    later = (8,) if length <= 128 else (16,) if length <= 512 else (32,) if length <= 9216 else (32, 32)
    first = cdiv(length, math.prod(later))
    step = max(next_power_of_2(first) // 16, 1)
    return cdiv(first, step) * step, *later


def plan_for(kind: str, length: int, device: torch.device, dtype: torch.dtype, *, for_taps: bool = False) -> Plan:
    """Return the cached plan for a kind of filter and a length.

    `dtype` is that of the matrix products. `for_taps` gives the transform of a linear convolution's weights.
    """
    split = split_for(kind, length)
    if split.method != "linear":
        return _spectral_plan(device, kind, length, dtype)
    # Matrices in bfloat16 are off by a fixed 2e-3, and a model could learn to read the future through that.
    keeps_errors = kind == "causal" and dtype == torch.bfloat16
    return _linear_plan(device, split.radices, for_taps and kind == "bidirectional", keeps_errors, dtype)


@device_constant
def _linear_plan(
    device: torch.device, radices: tuple[int, ...], has_future: bool, keeps_errors: bool, dtype: torch.dtype
) -> Plan:
    size = math.prod(radices)
    n = torch.arange(size, device=device)
    places = torch.stack([n, n - size if has_future else torch.full_like(n, ABSENT)], dim=1)
    factors, _ = factorize(radices, places, shift=0.25)
    stages = [_stage(factor, dtype, keeps_errors=keeps_errors, is_whole=factor is factors[-1]) for factor in factors]
    return Plan(tuple(stages), tuple(stages[:-1]), stages[-1], math.sqrt(size), True)


@device_constant
def _spectral_plan(device: torch.device, kind: str, length: int, dtype: torch.dtype) -> Plan:
    (method, radices), n = split_for(kind, length), torch.arange(length, device=device)
    order = torch.minimum(2 * n, 2 * (length - n) - 1) if kind == "dct" else n
    places = torch.stack([order, torch.full_like(n, ABSENT)], dim=1)
    if method == "chirp":
        factors, bins = factorize_by_chirp(radices, places)
        is_wanted = 2 * bins <= length
    else:
        factors, bins = factorize(radices, places, half=True)
        is_wanted = (2 * bins <= length) | (2 * bins % radices[0] != 0)  # a real remainder gives each bin twice
    last, signs = _read_out(factors.pop(), bins, is_wanted, kind, length)
    stages = [_stage(factor, dtype) for factor in factors]
    stages.append(_stage(last, dtype, signs=signs, is_whole=method == "factored"))
    if method == "factored":
        return Plan(tuple(stages), tuple(stages[:-1]), stages[-1], 1.0, kind == "dft")
    count = stages[-1].length
    in_order = F.pad(torch.arange(count, device=device), (0, -count % BLOCK), value=ABSENT).view(-1, BLOCK).int()
    return Plan(tuple(stages), tuple(stages), Stage(None, None, in_order, in_order, count), 1.0, kind == "dft")


def _read_out(last: Factor, bins: Tensor, is_wanted: Tensor, kind: str, length: int) -> tuple[Factor, Tensor]:
    """Return the last factor with its results in their public order, and the sign of each imaginary part."""
    is_real = 2 * bins % length == 0
    matrices = last.matrices * (2 - is_real.double()).sqrt()[..., None]  # the others stand for two bins
    if kind == "dct":
        # Bin k gives the coefficients k and L − k. For bin L / 2 they are one, which takes the whole weight.
        turned = rotation(bins.double() / (4 * length)) * (1 + (2 * bins == length).double()).sqrt()
        matrices, signs = matrices * turned[..., None], -torch.ones_like(bins)
        targets = torch.stack([bins, torch.where(is_real, ABSENT, length - bins)], dim=-1)
    else:
        folded = torch.minimum(bins, length - bins)
        signs = torch.where(is_real, 0, torch.where(folded == bins, 1, -1))
        targets = torch.stack([2 * folded, 2 * folded + 1], dim=-1)
    return Factor(matrices, last.sources, torch.where(is_wanted[..., None], targets, ABSENT)), signs


def _stage(
    factor: Factor,
    dtype: torch.dtype,
    *,
    signs: Tensor | None = None,
    keeps_errors: bool = False,
    is_whole: bool = False,
) -> Stage:
    """Convert a factor to real matrices. Unless it `is_whole`, rows and columns that no group uses are left out."""
    re, im = factor.matrices.real.float(), factor.matrices.imag.float()
    to_re, to_im = torch.stack([re, -im], dim=-1), torch.stack([im, re], dim=-1)  # (M, outputs, inputs, 2)
    if signs is not None:
        to_im *= signs[..., None, None]
    matrices = torch.stack([to_re, to_im], dim=2).flatten(3).flatten(1, 2)
    sources, targets = factor.sources.flatten(1), factor.targets.flatten(1)
    if not is_whole:
        columns, rows = (sources != ABSENT).any(0), (targets != ABSENT).any(0)
        matrices, sources, targets = matrices[:, rows][..., columns], sources[:, columns], targets[:, rows]
    sources, targets = (_padded(places.int()) for places in (sources, targets))
    matrices = F.pad(matrices, (0, sources.shape[1] - matrices.shape[2], 0, targets.shape[1] - matrices.shape[1]))
    rounded = matrices.to(dtype).contiguous()
    errors = (matrices - rounded).to(dtype).contiguous() if keeps_errors else None
    return Stage(rounded, errors, sources, targets, int(targets.max()) + 1)


def _padded(places: Tensor) -> Tensor:
    """Pad an index table to whole blocks. Tensor cores take powers of two from 16 up."""
    block = min(max(next_power_of_2(places.shape[1]), 16), BLOCK)
    return F.pad(places, (0, -places.shape[1] % block), value=ABSENT).contiguous()
