"""Map between the positions and the frequency bins of one batch. With padding, each sample has its own bins."""

import torch
from torch import Tensor

from ess.operators.ragged import spans
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.api import Transform, padded_filter, spectral_filter, spectrum
from zoo.ops.fftconv.ragged import has_bin
from zoo.ops.precision import upcast


class Domain:
    """A Domain transforms and filters signals like `x`, (B, L, ·), which are zero where masked.

    Spectra are (B or 1, bins, D).
    """

    def __init__(self, transform: Transform, x: Tensor, mask: Tensor | None, backend: BackendName) -> None:
        self.transform, self.mask, self.backend = transform, mask, backend
        self.batch, self.length, self.device = x.shape[0], x.shape[1], x.device
        self.spans = None if mask is None else torch.stack(spans(mask), dim=1)
        self.has_bin = None if self.spans is None else has_bin(transform, self.spans.diff(), self.length)

    def analyse(self, x: Tensor) -> Tensor:
        return spectrum(x.mT, self.transform, self.backend, self.spans).mT

    def analyse_taps(self, taps: Tensor) -> Tensor:
        """Return the spectrum of the taps, (L, D). A shorter sample takes the first taps."""
        if self.spans is None:
            return self.analyse(taps[None])
        starts, lengths = self._extents()
        lags = torch.arange(self.length, device=self.device) - starts
        rows = torch.where((lags >= 0) & (lags < lengths), lags, self.length)
        return self.analyse(
            torch.cat([taps, torch.zeros_like(taps[:1])]).index_select(0, rows.flatten()).view(*rows.shape, -1)
        )

    def filter(self, z: Tensor, response: Tensor, gate: Tensor | None) -> Tensor:
        """Return `gate ⊙ F⁻¹(response ⊙ F z)`."""
        post = None if gate is None else gate.mT
        if self.spans is None:
            return spectral_filter(z.mT, response.mT, transform=self.transform, post_gate=post, backend=self.backend).mT
        return padded_filter(
            z.mT, response.mT, self.spans, transform=self.transform, post_gate=post, backend=self.backend
        ).mT

    def wrap(self, x: Tensor, taps: int) -> Tensor:
        """Pad each sample around its own circle, for a centred convolution: (B, L + taps − 1, D)."""
        starts, lengths = self._extents()
        positions = torch.arange(self.length + taps - 1, device=self.device) - taps // 2
        return _take(x, starts + (positions - starts) % lengths)

    def resample(self, h: Tensor, source: "Domain") -> Tensor:
        """Resample a spectrum of `source` to this domain's bins. Bin k of any length lies at the frequency k / length.

        A finer spectrum is averaged into the two nearest bins, since interpolation would skip most of it.
        """
        h = upcast(h)
        below, above, share = self._neighbours(source, h.real.dtype)
        interpolated = _take(h, below) * (1 - share) + _take(h, above) * share

        below, above, share = source._neighbours(self, h.real.dtype)
        weight = torch.ones_like(share) if source.has_bin is None else source.has_bin[..., None].to(share.dtype)

        def spread(z: Tensor) -> Tensor:
            sums = z.new_zeros(self.batch, interpolated.shape[1], z.shape[2])
            sums = sums.scatter_add(1, below[..., None].expand_as(z), (1 - share) * z)
            return sums.scatter_add(1, above[..., None].expand_as(z), share * z)

        total = spread(weight)
        averaged = spread(h * weight) / torch.where(total > 0, total, 1)
        return torch.where((source._extents()[1] > self._extents()[1])[..., None], averaged, interpolated)

    def _neighbours(self, other: "Domain", dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each bin here, the two bins of `other` around its frequency, and the share of the upper one."""
        lengths, other_lengths = self._extents()[1], other._extents()[1]
        bins = self.length if self.transform == "dct" else self.length // 2 + 1
        last = other_lengths - 1 if self.transform == "dct" else other_lengths // 2
        scaled = torch.arange(bins, device=self.device) * other_lengths
        below, share = scaled // lengths, (scaled % lengths).to(dtype) / lengths
        return below.minimum(last), (below + 1).minimum(last), share[..., None]

    def _extents(self) -> tuple[Tensor, Tensor]:
        """Return each sample's start and length, (B, 1). A sample that is all padding counts as one position."""
        if self.spans is None:
            starts = torch.zeros(self.batch, 1, dtype=torch.int64, device=self.device)
            return starts, starts + self.length
        return self.spans[:, :1], self.spans.diff().clamp(min=1)


def _take(x: Tensor, positions: Tensor) -> Tensor:
    """Gather each sample's `positions`: (B, L, D) and (B, n) -> (B, n, D)."""
    return x.gather(1, positions[..., None].expand(-1, -1, x.shape[2]))
