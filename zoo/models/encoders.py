"""Encode tokens, images, series and waveforms as sequences, (B, L, D)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.ops.precision import no_autocast
from zoo.utils.errors import InputError

BANDS = 32
STEM_TAPS = 128  # 8 ms at 16 kHz


class SmallEmbedding(nn.Embedding):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.weight, std=0.3)


class ZeroEmbedding(nn.Embedding):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight)


class TextEncoder(nn.Module):
    """Embed each of (B, L) tokens, and add the embeddings of the hashed n-grams that end there, as in fastText.

    In training, a share `dropout` of the tokens is replaced by a mask token, whose number is `vocab`.
    """

    BUCKETS, BASE, MODULUS = 4096, 257, 1_000_003

    def __init__(self, dim: int, vocab: int, ngrams: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.vocab, self.ngrams, self.dropout = vocab, ngrams, dropout
        self.tokens = SmallEmbedding(vocab + 1, dim)
        if ngrams:
            self.hashed = ZeroEmbedding(self.BUCKETS, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training and self.dropout:
            tokens = tokens.masked_fill(torch.rand(tokens.shape, device=tokens.device) < self.dropout, self.vocab)
        x, code = self.tokens(tokens), tokens
        for n in range(2, max(self.ngrams, default=0) + 1):
            code = (nn.functional.pad(code, (1, -1)) * self.BASE + tokens) % self.MODULUS
            if n in self.ngrams:
                x = x + self.hashed((31 * code + n) % self.BUCKETS)
        return x


class ConvStem(nn.Sequential):
    """Embed patches with 3 × 3 convolutions (Xiao et al., 2021): (B, 3, size, size) -> (B, patches, D).

    Each stage halves the image's side and doubles its channels, so `patch` is a power of two. A last convolution
    keeps both.
    """

    def __init__(self, dim: int, patch: int) -> None:
        super().__init__()
        channels = 3
        for later_stages in reversed(range(int(math.log2(patch)))):
            width = max(dim >> later_stages, 1)
            self.extend([nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(2), nn.GELU()])
            channels = width
        self.append(nn.Conv2d(dim, dim, 3, padding=1))

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)  # faster, and already the layout of the result
        return super().forward(pixels).flatten(2).mT


class PatchEncoder(nn.Module):
    """Embed an image's square patches in reading order, by a linear map or a `stem`, and add learned `positions`.

    The images are (B, 3, size, size): uint8, or floats from 0 to 1.
    """

    def __init__(self, dim: int, size: int, patch: int, positions: bool = True, stem: bool = False) -> None:
        from timm.layers import PatchEmbed

        super().__init__()
        self.size = size
        self.patches = ConvStem(dim, patch) if stem else PatchEmbed(size, patch, in_chans=3, embed_dim=dim)
        self.positions = nn.Parameter(torch.empty((size // patch) ** 2, dim)) if positions else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.positions is not None:
            nn.init.normal_(self.positions, std=0.1)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (3, self.size, self.size):
            raise InputError(f"Images must be (batch, 3, {self.size}, {self.size}), not {tuple(images.shape)}.")
        pixels = images.to(next(self.patches.parameters()).dtype) / (1 if images.is_floating_point() else 255)
        x = self.patches((pixels - 0.5) / 0.25)
        return x if self.positions is None else x + self.positions

    def no_weight_decay(self) -> set[str]:
        return {"positions"}


class SeriesEncoder(nn.Module):
    """Make a token of each step of (B, L, channels) scaled values.

    NaN is a missing value, which the model gets as a zero and a flag.
    """

    def __init__(self, dim: int, channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(2 * channels, dim)

    def forward(self, series: Tensor) -> Tensor:
        return self.proj(torch.cat([series.nan_to_num(), series.isnan()], dim=-1).to(self.proj.weight.dtype))


class WaveEncoder(nn.Module):
    """Make a token of every `stride` samples of (B, samples) waveforms: int16, or floats from -1 to 1.

    A token holds the log energies of a learned strided convolution, whose filters come in pairs and start as a
    mel-spaced filterbank. At stride 1 it is a raw sample instead, unless there is a `stem`.
    """

    def __init__(self, dim: int, stride: int, sample_rate: int, bands: int = BANDS, stem: bool = False) -> None:
        super().__init__()
        self.stride, self.sample_rate, self.bands = stride, sample_rate, bands
        taps = max(5 * stride // 2, STEM_TAPS if stem else 0)
        self.filters = None if stride == 1 and not stem else nn.Parameter(torch.empty(2 * bands, taps))
        self.proj = nn.Linear(1 if self.filters is None else bands, dim)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.filters is not None:
            self.filters.copy_(_filterbank(self.bands, self.filters.shape[1], self.sample_rate))

    def forward(self, waves: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalise each waveform's loudness, and return its tokens. `mask` has an entry per token, not per sample."""
        if waves.ndim != 2:
            raise InputError(f"Waveforms must be (batch, samples), not {tuple(waves.shape)}.")
        waves = waves.float() / (1 if waves.is_floating_point() else 2**15)
        if mask is None:
            waves = waves - waves.mean(-1, keepdim=True)
            power = waves.square().mean(-1, keepdim=True)
        else:
            real = mask.repeat_interleave(self.stride, dim=1)
            waves = (waves - (waves * real).sum(-1, keepdim=True) / real.sum(-1, keepdim=True)) * real
            power = waves.square().sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
        # Loudness says nothing. This is rsqrt(power + 1e-8), whose tiny addend an export to ONNX would take for zero.
        waves = waves * (1e4 * torch.rsqrt(1e8 * power + 1))
        if self.filters is None:
            return self.proj(waves[..., None].to(self.proj.weight.dtype))
        with no_autocast(waves.device):
            taps = self.filters.shape[-1]
            padded = nn.functional.pad(waves, ((taps - self.stride) // 2, (taps - self.stride + 1) // 2))
            responses = padded.unfold(-1, taps, self.stride) @ self.filters.float().T / math.sqrt(taps)
            cosine, sine = responses.chunk(2, dim=-1)  # (B, L, bands)
            levels = torch.log(cosine.square() + sine.square() + 1e-3) / 3 + 1  # about unit scale
        return self.proj(levels.to(self.proj.weight.dtype))

    def no_weight_decay(self) -> set[str]:
        return {"filters"}


def _filterbank(bands: int, taps: int, sample_rate: int) -> Tensor:
    """Return Gabor filters, (2 · bands, taps): the cosines, then the sines. Each is as wide as its band."""
    mels = torch.linspace(0, math.log1p(sample_rate / 2 / 700), bands + 2)
    edges = 700 * mels.expm1() * (2 * math.pi / sample_rate)  # radians per sample
    centres, widths = edges[1:-1, None], (edges[2:] - edges[:-2])[:, None] / 4
    n = torch.arange(taps) - (taps - 1) / 2
    window = torch.exp(-0.5 * (n * widths) ** 2) * torch.cos(math.pi * n / taps)
    window = window * window.square().mean(-1, keepdim=True).rsqrt()
    return torch.cat([window * torch.cos(centres * n), window * torch.sin(centres * n)])
