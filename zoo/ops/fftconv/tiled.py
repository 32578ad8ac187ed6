"""Run the `torch` backend: `torch.fft` on any device, with a backward pass that recomputes the spectra.

On a CPU the rows go through in tiles, which stay in the cache and make no large temporaries.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs
from zoo.ops.fftconv.bases import Basis, basis_for
from zoo.ops.precision import common_dtype, working_dtype

CPU_TILE_POINTS = 2**19
CPU_TILE_MIN_ROWS = 32  # each FFT call plans anew, which long rows must share
ACCELERATOR_TILE_POINTS = 2**28

Tile = tuple[slice, slice]  # samples, channels


def forward(
    u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str, save: bool
) -> tuple[Outputs, Inputs]:
    """Apply the gated filter, a tile at a time. `u` and the gates are (B, D, L), and `weights` is (B or 1, D, K)."""
    basis = basis_for(kind, u.shape[-1], weights.shape[-1], working_dtype(u, weights, pre, post))
    y = torch.empty_like(u, dtype=common_dtype(u, pre, post))
    # For the mixers' transposed views, finding the ungated output again would cost a transposing copy too.
    is_kept = post is not None and u.stride(-1) != 1 and y.dtype != torch.float16  # float16 could overflow
    ungated = torch.empty_like(y) if save and is_kept else None
    for tile, gains in _tiles(u, weights, basis):
        spectrum = basis.analyse(u[tile], _part(pre, tile)).mul_(gains)
        signal = basis.synthesise(spectrum)
        _store(y[tile], signal if ungated is None else ungated[tile].copy_(signal), _part(post, tile))
    return (y,), () if ungated is None else (ungated,)


def backward(
    grads: Outputs, saved: Inputs, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str
) -> Inputs:
    basis = basis_for(kind, u.shape[-1], weights.shape[-1], working_dtype(u, weights, pre, post))
    dy, du, dweights = grads[0], torch.empty_like(u), torch.empty_like(weights)
    dpre, dpost = (None if gate is None else torch.empty_like(gate) for gate in (pre, post))
    shared, correlation = len(weights) < len(u), u.new_empty(0)
    for tile, conjugate_gains in _tiles(u, weights, basis, conjugate=True):
        samples, channels = tile
        spectrum = basis.analyse(u[tile], _part(pre, tile)).conj_physical_()
        dspectrum = basis.analyse(dy[tile], _part(post, tile))
        if shared and samples.start:  # summed over the batch, so that one inverse transform serves it all
            correlation[: len(spectrum)].addcmul_(spectrum, dspectrum)
        else:
            correlation = spectrum * dspectrum
        if not shared or samples.stop >= len(u):
            grad = basis.weights_grad(correlation.sum(0, keepdim=True) if shared else correlation)
            dweights[slice(None) if shared else samples, channels] = grad if weights.is_complex() else grad.real

        if dpost is not None and saved:
            _store(dpost[tile], dy[tile], _part(saved[0], tile))
        elif dpost is not None:
            _store(dpost[tile], basis.synthesise(spectrum.mul_(conjugate_gains).conj_physical_()), dy[tile])
        dz = basis.synthesise(dspectrum.mul_(conjugate_gains))
        if pre is None or dpre is None:
            du[tile] = dz
        else:
            dz = dz if du.stride(-1) == 1 else torch.empty_like(u[tile], dtype=dz.dtype).copy_(dz)
            torch.mul(dz, pre[tile], out=du[tile])
            torch.mul(dz, u[tile], out=dpre[tile])
    return du, dweights, dpre, dpost


def _tiles(u: Tensor, weights: Tensor, basis: Basis, *, conjugate: bool = False) -> Iterator[tuple[Tile, Tensor]]:
    """Yield each tile with its gains. All samples of one run of channels come before the next run."""
    batch, width, _ = u.shape
    if u.device.type == "cpu":
        rows = max(CPU_TILE_POINTS // basis.size, CPU_TILE_MIN_ROWS)
    else:
        rows = max(ACCELERATOR_TILE_POINTS // basis.size, 1)

    def gains(part: Tensor) -> Tensor:
        factors = basis.gains(part)  # in new memory, where it is complex
        return factors.conj_physical_() if conjugate and factors.is_complex() else factors

    for channels in _even_slices(width, rows):
        shared = gains(weights[:, channels]) if len(weights) == 1 else None
        for samples in _even_slices(batch, max(rows // width, 1)):
            yield (samples, channels), gains(weights[samples, channels]) if shared is None else shared


def _even_slices(count: int, most: int) -> list[slice]:
    parts = -(-count // most)
    size = -(-count // parts)
    return [slice(start, start + size) for start in range(0, count, size)]


def _part(gate: Tensor | None, tile: Tile) -> Tensor | None:
    return None if gate is None else gate[tile]


def _store(target: Tensor, signal: Tensor, gate: Tensor | None) -> None:
    if gate is None:
        target.copy_(signal)
    else:
        torch.mul(gate, signal, out=target)
