"""The default backend: `torch.fft` on any device, with a backward pass that recomputes the spectra.

On a CPU the rows go through in tiles, which stay in the cache and make no large temporaries.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zoo.ops.bases import Basis, basis_for
from zoo.ops.precision import common_dtype, no_autocast, working_dtype

CPU_TILE_POINTS = 2**19
CPU_TILE_LEAST_ROWS = 16  # each FFT call plans anew, which long rows must share
ACCELERATOR_TILE_POINTS = 2**28

Tile = tuple[slice, slice]  # samples, channels


def forward(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str) -> Tensor:
    """`u` and the gates are (B, D, L); `weights` is (B or 1, D, K)."""
    basis = basis_for(kind, u.shape[-1], weights.shape[-1], working_dtype(u, weights, pre, post))
    y = _empty_output(u, weights, pre, post, kind)
    with no_autocast(u.device):
        for tile, gains in _tiles(u, weights, basis):
            spectrum = basis.analyse(u[tile], _part(pre, tile)).mul_(gains)
            _store(y[tile], basis.synthesise(spectrum), _part(post, tile))
    return y


def backward(
    dy: Tensor, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str
) -> list[Tensor]:
    """The gradients of `u`, `weights` and each gate that is present."""
    basis = basis_for(kind, u.shape[-1], weights.shape[-1], working_dtype(u, weights, pre, post))
    du, dweights, *dgates = grads = _empty_grads(dy, u, weights, pre, post, kind)
    shared = len(weights) < len(u)
    total = None
    with no_autocast(u.device):
        for tile, gains in _tiles(u, weights, basis):
            spectrum = basis.analyse(u[tile], _part(pre, tile))
            if post is not None:
                _store(dgates[-1][tile], basis.synthesise(spectrum * gains), dy[tile])
            dspectrum = basis.analyse(dy[tile], _part(post, tile))
            correlation = spectrum.conj_physical_().mul_(dspectrum)

            dz = basis.synthesise(dspectrum.mul_(gains.conj()))
            if pre is None:
                du[tile] = dz
            else:
                dz = dz if du.stride(-1) == 1 else torch.empty_like(u[tile], dtype=dz.dtype).copy_(dz)
                torch.mul(dz, pre[tile], out=du[tile])
                torch.mul(dz, u[tile], out=dgates[0][tile])

            samples, channels = tile
            if shared:  # sum over the batch first, so that one inverse transform serves it all
                correlation = correlation.sum(0, keepdim=True)
                total = correlation if total is None else total.add_(correlation)
                if samples.stop < len(u):
                    continue
                samples, correlation, total = slice(None), total, None
            grad = basis.weights_grad(correlation)
            dweights[samples, channels] = grad if weights.is_complex() else grad.real
    return grads


def _tiles(u: Tensor, weights: Tensor, basis: Basis) -> Iterator[tuple[Tile, Tensor]]:
    """Each tile with its gains. The samples of one run of channels come in a row."""
    batch, width, _ = u.shape
    if u.device.type == "cpu":
        rows = max(CPU_TILE_POINTS // basis.size, CPU_TILE_LEAST_ROWS)
    else:
        rows = max(ACCELERATOR_TILE_POINTS // basis.size, 1)
    for channels in _even_slices(width, rows):
        shared = basis.gains(weights[:, channels]) if len(weights) == 1 else None
        for samples in _even_slices(batch, max(rows // width, 1)):
            yield (samples, channels), basis.gains(weights[samples, channels]) if shared is None else shared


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


def _empty_output(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str) -> Tensor:
    return torch.empty_like(u, dtype=common_dtype(u, pre, post))


def _empty_grads(
    dy: Tensor, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (u, weights, pre, post) if tensor is not None]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kind = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    grads = iter(_backward_op(dy, *inputs, ctx.kind))
    return *(None if tensor is None else next(grads) for tensor in inputs), None


# As registered ops, the loops over tiles are opaque to torch.compile, so a new length costs no new graph.
tiled_filter = torch.library.custom_op("zoo::tiled_filter", forward, mutates_args=())
tiled_filter.register_fake(_empty_output)
tiled_filter.register_autograd(_differentiate, setup_context=_keep_inputs)
_backward_op = torch.library.custom_op("zoo::tiled_filter_backward", backward, mutates_args=())
_backward_op.register_fake(_empty_grads)
