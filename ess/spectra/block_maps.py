"""Treat a block of a long convolution as a linear map, which is applied by FFT and never built."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators import Convolution, Operator, PiecewiseConvolution, Product, RaggedFilter
from ess.operators.convolution import GatedFilter
from ess.spectra.exact import checked_finite


def has_block_map(op: Operator) -> bool:
    """Test whether the operator's samples are real convolutions, or products of them."""
    if isinstance(op, Convolution) and any(tensor.is_complex() for tensor in op.tensors()):
        return False
    if isinstance(op, RaggedFilter | PiecewiseConvolution):
        return True
    return all(isinstance(factor, GatedFilter) for factor in (op.factors if isinstance(op, Product) else [op]))


class BlockMap:
    """A BlockMap multiplies vectors by `op[rows, columns]`, for one sample and channel. Vectors are (count, size)."""

    def __init__(self, op: Operator, rows: slice, columns: slice) -> None:
        factors = op.factors if isinstance(op, Product) else [op]
        spans = [columns, *[slice(0, op.length)] * (len(factors) - 1), rows]
        kind = _PiecewiseMap if isinstance(op, PiecewiseConvolution) else _FilterMap
        self.factors = [kind(factor, spans[n + 1], spans[n]) for n, factor in enumerate(factors)]
        self.height, self.width = rows.stop - rows.start, columns.stop - columns.start
        self.device = op.device

    def apply(self, vectors: Tensor, *, transposed: bool = False) -> Tensor:
        for factor in reversed(self.factors) if transposed else self.factors:
            vectors = torch.cat([factor.apply(some, transposed) for some in vectors.split(32)])
        return vectors


class _FilterMap:
    def __init__(self, op: Operator, rows: slice, columns: slice) -> None:
        assert isinstance(op, GatedFilter)
        toeplitz, hankel = op.diagonals()
        width = columns.stop - columns.start
        diagonals = rows.stop - rows.start + width - 1
        self.size = 1 << max(diagonals - 1, 1).bit_length()

        def spectrum(sequence: Tensor, start: int, shift: int) -> Tensor:
            crossing = checked_finite(sequence[0, 0, start : start + diagonals])
            return torch.fft.rfft(F.pad(crossing, (0, self.size - diagonals)).roll(shift))

        def gate(values: Tensor | None, span: slice) -> Tensor:
            gates = toeplitz.new_ones(op.length) if values is None else values[0, 0]
            return checked_finite((gates if op.mask is None else torch.where(op.mask[0], gates, 0))[span])

        self.toeplitz = spectrum(toeplitz, op.length + rows.start - columns.stop, 1 - width)
        self.hankel = None if hankel is None else spectrum(hankel, rows.start + columns.start, 0)
        self.gates = gate(op.pre_gate, columns), gate(op.post_gate, rows)

    def apply(self, vectors: Tensor, transposed: bool) -> Tensor:
        first, last = self.gates[::-1] if transposed else self.gates
        spectrum = torch.fft.rfft(vectors * first, self.size)
        mixed = spectrum * (self.toeplitz.conj() if transposed else self.toeplitz)
        if self.hankel is not None:
            mixed.addcmul_(spectrum.conj_physical_(), self.hankel)
        return torch.fft.irfft(mixed, self.size)[:, : len(last)] * last


class _PiecewiseMap:
    """A _PiecewiseMap stacks the blocks of the pieces, one under the other.

    The first block also takes the rows of padding before it, which are zero.
    """

    def __init__(self, op: Operator, rows: slice, columns: slice) -> None:
        assert isinstance(op, PiecewiseConvolution)
        self.maps, self.heights, top = [], [], rows.start
        for end, piece in op.pieces():
            if (bottom := min(end, rows.stop)) > top:
                self.maps.append(_FilterMap(piece, slice(top, bottom), columns))
                self.heights.append(bottom - top)
                top = bottom

    def apply(self, vectors: Tensor, transposed: bool) -> Tensor:
        if not transposed:
            return torch.cat([piece.apply(vectors, False) for piece in self.maps], dim=1)
        parts = zip(self.maps, vectors.split(self.heights, dim=1), strict=True)
        return torch.stack([piece.apply(part, True) for piece, part in parts]).sum(0)
