"""Compute gated long convolutions: `post_gate * filter(pre_gate * u)`."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import BackendName
from zoo.ops.fftconv.forms import FILTER, PADDED_FILTER, PADDED_TRANSFORM, TRANSFORM
from zoo.ops.precision import common_dtype, upcast
from zoo.ops.shapes import describe
from zoo.utils.errors import InputError, check_choice

Mode = Literal["causal", "circular", "bidirectional"]
Transform = Literal["dct", "dft"]


def fft_conv(
    u: Tensor,
    kernel: Tensor,
    *,
    mode: Mode = "causal",
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Convolve each channel with its own taps: `y[i] = Σ_lag kernel[lag] z[i - lag]`.

    `u` and the gates are (B, D, L), with any strides. `kernel` is (D, K), or (B, D, K) per sample.
    A `bidirectional` kernel has odd K, with lag 0 in the middle and past inputs to its right.
    Taps out of reach are ignored, or wrap around when `circular`.
    """
    check_choice("mode", mode, Mode)
    _check_shapes(u, "kernel", kernel, pre_gate, post_gate)
    if kernel.is_complex():
        raise InputError("kernel must be real. For complex gains, use spectral_filter(transform='dft').")
    length, taps = u.shape[-1], kernel.shape[-1]
    if mode == "bidirectional":
        if taps % 2 == 0:
            raise InputError(f"A bidirectional kernel needs an odd number of taps, not {taps}.")
        if (excess := taps // 2 - (length - 1)) > 0:
            kernel = kernel[..., excess:-excess]
    elif taps > length and mode == "circular":
        kernel = F.pad(upcast(kernel), (0, -taps % length)).unflatten(-1, (-1, length)).sum(-2)
    elif taps > length:
        kernel = kernel[..., :length]
    return _filter(u, kernel, pre_gate, post_gate, mode, backend)


def spectral_filter(
    u: Tensor,
    response: Tensor,
    *,
    transform: Transform = "dct",
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Scale each bin of a transform of size L: `y = F⁻¹(response ⊙ F z)`.

    `u` and the gates are (B, D, L), with any strides. `response` is (D, bins), or (B, D, bins) per
    sample: L real gains for the `dct`, and `L // 2 + 1` real or complex gains for the `dft`.
    """
    check_choice("transform", transform, Transform)
    _check_shapes(u, "response", response, pre_gate, post_gate)
    length = u.shape[-1]
    bins = length if transform == "dct" else length // 2 + 1
    if response.shape[-1] != bins:
        raise InputError(f"The {transform} of length {length} has {bins} bins, not {response.shape[-1]}.")
    if transform == "dct" and response.is_complex():
        raise InputError("A dct response must be real.")
    return _filter(u, response, pre_gate, post_gate, transform, backend)


def padded_filter(
    u: Tensor,
    response: Tensor,
    spans: Tensor,
    *,
    transform: Transform,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """Apply `spectral_filter` to each sample at its own length, with as many of the first bins as it has.

    `spans` is (B, 2): each sample's first position and the one past its last. Outside them, `u` must be zero, and the
    result means nothing.
    """
    inputs = {"u": u, "weights": response, "pre": pre_gate, "post": post_gate, "spans": spans}
    return run(PADDED_FILTER, backend, **inputs, kind=transform)[0]


def spectrum(
    signal: Tensor, transform: Transform, backend: BackendName = "auto", spans: Tensor | None = None
) -> Tensor:
    """Return the orthonormal transform along the last axis of (B, D, L). A dct has the signal's dtype.

    With `spans`, as in `padded_filter`, each sample has its own length, and zeros past its bins.
    """
    if spans is None:
        return run(TRANSFORM, backend, x=signal, kind=transform)[0]
    return run(PADDED_TRANSFORM, backend, x=signal, spans=spans, kind=transform)[0]


def check_backend(backend: str, kind: str) -> None:
    check_choice("backend", backend, BackendName)
    if backend == "torch-fftconv" and kind in ("dct", "dft"):
        raise InputError(
            f"The torch-fftconv backend convolves with taps and cannot filter in the {kind}. "
            "Use the backend 'auto' or 'torch'."
        )


def _filter(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str, backend: str) -> Tensor:
    check_backend(backend, kind)
    if u.numel() == 0:
        return u.to(common_dtype(u, pre, post), copy=True)
    weights = weights if weights.ndim == 3 else weights[None]
    return run(FILTER, backend, u=u, weights=weights, pre=pre, post=post, kind=kind)[0]


def _check_shapes(u: Tensor, name: str, weights: Tensor, pre: Tensor | None, post: Tensor | None) -> None:
    if not isinstance(u, Tensor) or u.ndim != 3 or u.shape[-1] == 0 or not u.is_floating_point():
        raise InputError(f"u must be a float tensor (batch, channels, length ≥ 1), not {describe(u)}.")
    batch, width, _ = u.shape
    shapes = ((width,), (1, width), (batch, width))
    if not isinstance(weights, Tensor) or weights.shape[:-1] not in shapes or weights.shape[-1] == 0:
        raise InputError(
            f"{name} must be ({width}, K) or ({batch}, {width}, K), not {describe(weights)}. "
            f"That follows from u as (batch, channels, length), which is {tuple(u.shape)}."
        )
    for gate_name, gate in (("pre_gate", pre), ("post_gate", post)):
        if gate is not None and (gate.shape != u.shape or gate.is_complex()):
            raise InputError(f"{gate_name} must be real and shaped like u, {tuple(u.shape)}, not {describe(gate)}.")
    if any(tensor is not None and tensor.device != u.device for tensor in (weights, pre, post)):
        raise InputError(f"{name} and the gates must be on the device of u, {u.device}.")
