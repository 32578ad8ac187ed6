"""Declare the filter and the bare transform as ops, each with its backends.

A filter takes `u` and the gates, (B, D, L), and weights, (B or 1, D, K), with every tap within reach. `kind` is a mode
or a transform. On a padded batch, `spans` is (B, 2): each sample's first position and the one past its last.
"""

import torch

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.op import Backend, Call, Case, Form, Op, Outputs, Passes, flags
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.fftconv import peer, ragged, reference, tiled, transforms
from zoo.ops.fftconv.staged.plan import MAX_LENGTH, split_for
from zoo.ops.precision import common_dtype

MIN_DCT_PRODUCTS = 2**20


def _load_cpu_filter(call: Call) -> Form:
    from zoo.ops.fftconv import cpu

    if call["kind"] in ("dct", "dft"):
        return cpu.FILTER
    return cpu.CIRCULAR_CONVOLUTION if call["kind"] == "circular" else cpu.CONVOLUTION


def _beats_a_matrix(call: Call) -> bool:
    """Tell whether the CPU kernel pays for its launches. Torch takes a short DCT as one small matrix product."""
    return call["kind"] != "dct" or call.first.numel() * call.first.shape[-1] >= MIN_DCT_PRODUCTS


def _load_staged_filter(call: Call) -> Form:
    from zoo.ops.fftconv.staged import launch

    return launch.CIRCULAR_FILTER if call["kind"] == "circular" else launch.FILTER


def _filter_case(call: Call) -> Case:
    (_, width, length), kind = call["u"].shape, call["kind"]
    is_by_rows = call["u"].stride(1) != 1  # such inputs are transposed first
    words = flags(by_rows=is_by_rows, per_sample=len(call["weights"]) > 1, pre=call["pre"], post=call["post"])
    return Case(" ".join([kind, split_for(kind, length).method, *words]), width, length)


def _transform_case(call: Call) -> Case:
    (_, width, length), kind = call["x"].shape, call["kind"]
    return Case(f"{kind} {split_for(kind, length).method}", width, length)


def _why_too_long(call: Call) -> str | None:
    length = call.first.shape[-1]
    return f"it takes lengths up to {MAX_LENGTH:,}, not {length:,}" if length > MAX_LENGTH else None


def _with_unit_gain(call: Call) -> Call:
    """Scale a trial's random inputs down, so that the gradient of the weights does not overflow float16.

    That gradient is a sum over the batch and the length.
    """
    weights = call["weights"]
    scale = 1 if call["kind"] in ("dct", "dft") else weights.shape[-1] ** 0.5
    return call.replace(u=call["u"] / 8, weights=weights / scale)


def _empty_signal(call: Call) -> Outputs:
    return (torch.empty_like(call["u"], dtype=common_dtype(call["u"], call["pre"], call["post"])),)


def _empty_spectrum(call: Call) -> Outputs:
    x = call["x"]
    if call["kind"] == "dct":
        return (torch.empty_like(x),)
    dtype = torch.complex128 if x.dtype == torch.float64 else torch.complex64
    return (x.new_empty(x.shape[0], x.shape[2] // 2 + 1, x.shape[1], dtype=dtype).mT,)


CPU_TRANSFORM = numba_backend(late("zoo.ops.fftconv.cpu:TRANSFORM"), is_worth_it=_beats_a_matrix)
FILTER = Op(
    "filter",
    inputs=("u", "weights", "pre", "post"),
    reference=reference.gated_filter,
    backends=(
        numba_backend(_load_cpu_filter, is_worth_it=_beats_a_matrix),
        triton_backend(_load_staged_filter, _why_too_long),
        torch_backend(Passes(tiled.forward, tiled.backward)),
        Backend("torch-fftconv", lambda call: peer.gated_filter),
    ),
    empty_outputs=_empty_signal,
    case=_filter_case,
    per_sample=("u", "weights", "pre", "post"),
    checked_part=sliced_along(u=1, weights=1, pre=1, post=1),
    make_valid=_with_unit_gain,
)
TRANSFORM = Op(
    "transform",
    inputs=("x",),
    reference=reference.transform,
    backends=(
        CPU_TRANSFORM,
        triton_backend(late("zoo.ops.fftconv.staged.launch:TRANSFORM"), _why_too_long),
        torch_backend(Passes(transforms.forward, transforms.backward)),
    ),
    empty_outputs=_empty_spectrum,
    case=_transform_case,
    per_sample=("x",),
    checked_part=sliced_along(x=1),
)
PADDED_FILTER = Op(
    "padded_filter",
    inputs=("u", "weights", "pre", "post", "spans"),
    reference=ragged.gated_filter,
    backends=(numba_backend(_load_cpu_filter), torch_backend(ragged.gated_filter)),
    empty_outputs=_empty_signal,
    is_traceable=True,
)
PADDED_TRANSFORM = Op(
    "padded_transform",
    inputs=("x", "spans"),
    reference=ragged.transform,
    backends=(numba_backend(CPU_TRANSFORM.load), torch_backend(ragged.transform)),
    empty_outputs=_empty_spectrum,
    is_traceable=True,
)
