"""Run attention. A padded batch and a window are ops with several backends, and all else goes to torch's SDPA."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.attention import flash, onnx, sdpa
from zoo.ops.dispatch.backends import torch_backend
from zoo.ops.dispatch.choice import is_onnx_export, needs_reference, run
from zoo.ops.dispatch.op import Backend, Call, Case, Op, flags
from zoo.ops.precision import to_autocast_dtype

MAX_CHECKED_SCORES = 2**26


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return the values, mixed by softmax attention. A position sees those less than `window` away.

    `q`, `k` and `v` are (B, H, L, P), and `mask` is (B, L). There may be fewer queries than keys. They are then the
    last positions.
    """
    count, length = q.shape[2], k.shape[2]
    if count < length:
        if count <= sdpa.MAX_BLOCK:
            return sdpa.for_last_queries(q, k, v, mask, causal=causal, window=window)
        q = F.pad(q, (0, 0, length - count, 0))
        with sdpa.without_cudnn(q.device):
            return attend(q, k, v, causal=causal, window=window, mask=mask, backend=backend)[:, :, -count:]
    if is_onnx_export():
        return onnx.attend(q, k, v, mask, causal=causal, window=window)
    if backend == "reference" or needs_reference():
        return sdpa.reference(q, k, v, mask, causal=causal, window=window)
    q, k, v = map(to_autocast_dtype, (q, k, v))
    if window is not None and (torch.compiler.is_exporting() or window < length):  # an export serves every length
        return run(WINDOW, backend, q=q, k=k, v=v, mask=mask, causal=causal, window=window)[0]
    if mask is not None:
        return run(PADDED, backend, q=q, k=k, v=v, mask=mask, causal=causal)[0]
    return sdpa.fused(q, k, v, is_causal=causal)


def _checked_part(call: Call) -> Call:
    """Keep as many samples and positions as a trial can check: in float64, SDPA builds the scores."""
    (_, heads, length, _), mask, window = call["q"].shape, call["mask"], call.options.get("window")
    scores = MAX_CHECKED_SCORES // heads
    if window is None:
        positions = min(math.isqrt(scores), length)
        samples = scores // positions**2
    else:
        positions = max(scores // (3 * window), 2 * window)
        samples = max(positions // length, 1)
    part = {name: call[name][:samples, :, :positions] for name in ("q", "k", "v")}
    return call.replace(**part, mask=None if mask is None else mask[:samples, :positions])


def _case(call: Call) -> Case:
    _, heads, length, width = call["q"].shape
    window = [f"window={call['window']}"] if "window" in call.options else []
    words = [*window, f"{heads}-heads", *flags(causal=call["causal"], masked=call["mask"])]
    return Case(" ".join(words), heads * width, length)


_FLASH_ATTN = Backend(
    "flash-attn", lambda call: flash.by_flash_attn, flash.why_no_flash_attn, devices=("cuda",), needs_trial=True
)
_TORCH_VARLEN = Backend(
    "torch-varlen", lambda call: flash.by_torch_varlen, flash.why_no_torch_varlen, devices=("cuda",), needs_trial=True
)
PADDED = Op(
    "padded_attention",
    inputs=("q", "k", "v", "mask"),
    reference=sdpa.reference,
    backends=(_FLASH_ATTN, torch_backend(sdpa.padded)),
    empty_outputs=lambda call: (call["q"].new_empty(call["q"].shape),),
    is_traceable=True,
    case=_case,
    per_sample=("q", "k", "v", "mask"),
    checked_part=_checked_part,
)
WINDOW = Op(
    "window_attention",
    inputs=PADDED.inputs,
    reference=sdpa.reference,
    backends=(_FLASH_ATTN, _TORCH_VARLEN, torch_backend(sdpa.by_blocks)),
    empty_outputs=PADDED.empty_outputs,
    is_traceable=True,
    has_free_length=False,
    case=_case,
    per_sample=PADDED.per_sample,
    checked_part=_checked_part,
)
