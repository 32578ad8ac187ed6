"""The kernels. A program owns one tile of `ROWS × COLS`, which stays on the chip from load to store.

`KIND` is "taps", "dct" or "dft". Weights are a `Signal` for taps, and else a `Spectrum`.
An optional `Signal` comes with a `HAS_` flag, because Triton 3.6 cannot compare such a tuple with None.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from zoo.ops.fftconv.rows.memory import (
    Signal,
    Spectrum,
    bins_of,
    load_signal,
    load_spectrum,
    reorder,
    store_signal,
    store_spectrum,
)
from zoo.ops.fftconv.rows.monarch import analyse, conjugate, positions, scaled, synthesise, times
from zoo.ops.fftconv.rows.plan import Dft


class Work(NamedTuple):
    """A program takes one channel of `samples` samples, which share their weights."""

    width: int
    samples: int
    weight_rows: int
    size: int  # N, of the whole transform


@triton.jit
def filter_forward(
    u: Signal,
    weights: Signal | Spectrum,
    y: Signal,
    work: Work,
    dft: Dft,
    KIND: tl.constexpr,
    EVENS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    n, inside = positions(dft, 0, ROWS, COLS)
    at = reorder(n, dft, EVENS_FIRST)
    gains = _gains(weights, program % work.weight_rows, work.size, dft, n, inside, KIND)
    for sample in tl.range(work.samples, num_stages=1, disable_licm=True):
        row = _row(program, sample, work)
        z = analyse(load_signal(u, row, at, inside, dft), dft, n, inside)
        store_signal(y, synthesise(times(z, gains), dft, n, inside), row, at, inside, dft)


@triton.jit
def filter_backward(
    u: Signal,
    dy: Signal,
    weights: Signal | Spectrum,
    du: Signal,
    dpre: Signal | None,
    dpost: Signal | None,
    dweights: Signal | Spectrum,
    work: Work,
    dft: Dft,
    HAS_DPRE: tl.constexpr,
    HAS_DPOST: tl.constexpr,
    KIND: tl.constexpr,
    EVENS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """`dweights` has a row per program, the sum over its samples."""
    program = tl.program_id(0)
    n, inside = positions(dft, 0, ROWS, COLS)
    at = reorder(n, dft, EVENS_FIRST)
    gains = _gains(weights, program % work.weight_rows, work.size, dft, n, inside, KIND)
    sum_re, sum_im = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for sample in tl.range(work.samples, num_stages=1, disable_licm=True):
        row = _row(program, sample, work)
        z = analyse(load_signal(u, row, at, inside, dft), dft, n, inside)
        if HAS_DPOST:
            store_signal(dpost, synthesise(times(z, gains), dft, n, inside), row, at, inside, dft)

        dspectrum = analyse(load_signal(dy, row, at, inside, dft), dft, n, inside)
        if KIND == "dct":
            sum_re += dspectrum[0] * z[0]
        else:
            correlation = times(dspectrum, conjugate(z))
            sum_re += correlation[0]
            sum_im += correlation[1]

        dz = synthesise(times(dspectrum, conjugate(gains)), dft, n, inside)
        store_signal(du, dz, row, at, inside, dft)
        if HAS_DPRE:
            store_signal(dpre, dz, row, at, inside, dft)

    if KIND == "taps":
        dtaps = synthesise((sum_re, sum_im), dft, n, inside)
        store_signal(dweights, scaled(dtaps, 1.0 / work.size), program, n, inside, dft)
    else:
        k = bins_of(dweights, program, dft, ROWS, COLS)
        store_spectrum(dweights, scaled((sum_re, sum_im), _share(k, work.size, KIND)), program, k, inside, KIND)


@triton.jit
def outer_pass(
    signal: Signal,
    twin: Signal | None,
    parts: tl.tensor,
    dft: Dft,
    HAS_TWIN: tl.constexpr,
    ADJOINT: tl.constexpr,
    EVENS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Split a signal into `parts`, (·, rows, imaginary and real, cols), or join them into it and its `twin`."""
    blocks = (dft.cols + COLS - 1) // COLS
    row, first_col = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLS
    n, inside = positions(dft, first_col, ROWS, COLS)
    at = reorder(n, dft, EVENS_FIRST)
    imaginary = parts + row.to(tl.int64) * 2 * dft.rows * dft.cols + (n + tl.arange(0, ROWS)[:, None] * dft.cols)
    if ADJOINT:
        re = tl.load(imaginary + dft.cols, inside, 0.0).to(tl.float32)
        z = synthesise((re, tl.load(imaginary, inside, 0.0).to(tl.float32)), dft, n, inside)
        store_signal(signal, z, row, at, inside, dft)
        if HAS_TWIN:
            store_signal(twin, z, row, at, inside, dft)
    else:
        z = analyse(load_signal(signal, row, at, inside, dft), dft, n, inside)
        tl.store(imaginary + dft.cols, z[0], inside)
        tl.store(imaginary, z[1], inside)


@triton.jit
def _row(program: tl.tensor, sample: tl.tensor, work: Work) -> tl.tensor:
    return (program // work.width * work.samples + sample) * work.width + program % work.width


@triton.jit
def _gains(
    weights: Signal | Spectrum,
    row: tl.tensor,
    size: tl.tensor,
    dft: Dft,
    n: tl.tensor,
    inside: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """The factor on each bin, with the inverse transform's scale."""
    if KIND == "taps":
        gains = scaled(analyse(load_signal(weights, row, n, inside, dft), dft, n, inside), 1.0 / size)
    else:
        k = bins_of(weights, row, dft, n.shape[0], n.shape[1])
        gains = scaled(load_spectrum(weights, row, k, inside, KIND), _share(k, size, KIND))
    return gains


@triton.jit
def _share(k: tl.tensor, size: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Only the real part of the inverse is kept, so most bins stand for their mirror images too."""
    alone = k == 0
    if KIND == "dft":
        alone |= 2 * k == size
    return tl.where(alone, 1.0, 2.0) * (1.0 / size)
