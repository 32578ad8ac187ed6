"""Run attention on the variable-length flash kernels of torch and of the optional package `flash-attn`.

Both take all samples as one run of tokens, with the offsets at which its sequences start. No shape here depends on the
values of the mask, so the host never waits, and a CUDA graph can hold the call.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.attention.sdpa import ALIGNMENT, with_mask_channel, zero_masked
from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Call

MAX_CHANNELS = 256  # of a head
MAX_SAMPLES = 65_535 // 2  # CUDA limits that axis of the launch grid, and a padded sample is two sequences


def why_no_flash_attn(call: Call) -> str | None:
    if hardware.package_version("flash-attn") is None:
        return "it is an extra: pip install --no-build-isolation 'mixer-zoo[flash-attn]'"
    return _why_no_flash_kernel(call)


def why_no_torch_varlen(call: Call) -> str | None:
    if call["mask"] is None and call["q"].shape[3] % ALIGNMENT:
        return f"it needs heads whose channels are a multiple of {ALIGNMENT}"
    return _why_no_flash_kernel(call)


def by_flash_attn(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int | None = None
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    kernel = partial(flash_attn_varlen_func, softmax_scale=q.shape[3] ** -0.5, causal=causal)
    if window is None:
        assert mask is not None
        return _with_padding_apart(kernel, q, k, v, mask)
    return _in_place(partial(kernel, window_size=_reach(causal, window)), q, k, v, mask)


def by_torch_varlen(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, window: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return _in_place(partial(varlen_attn, scale=q.shape[3] ** -0.5, window_size=_reach(causal, window)), q, k, v, mask)


def _why_no_flash_kernel(call: Call) -> str | None:
    q = call["q"]
    if reason := hardware.why_no_gpu(q.device):
        return reason
    if {call[name].dtype for name in ("q", "k", "v")} not in ({torch.float16}, {torch.bfloat16}):
        return "it takes only float16 and bfloat16"
    has_mask_channel = "window" in call.options and call["mask"] is not None
    channels = MAX_CHANNELS - has_mask_channel
    if q.shape[3] > channels or call["v"].shape != q.shape:
        return f"it takes heads of up to {channels} channels, as many for the values as for the queries"
    if q.numel() == 0 or len(q) > MAX_SAMPLES:
        return f"it takes from 1 to {MAX_SAMPLES:,} samples"
    return None


def _reach(causal: bool, window: int) -> tuple[int, int]:
    """Return how many keys a query sees to its left and to its right."""
    return window - 1, 0 if causal else window - 1


def _in_place(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Run each sample as one sequence. A window counts masked positions too, so no token may move."""
    batch, _, length, width = q.shape
    if mask is not None:
        q, k, v = with_mask_channel(q, k, v, mask)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))  # (B · L, H, P)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    y = kernel(q, k, v, starts, starts, length, length)
    return zero_masked(y.unflatten(0, (batch, length)).transpose(1, 2)[..., :width], mask)


def _with_padding_apart(kernel: Callable, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Run each sample as two sequences: its real tokens, in their order, and then its padding."""
    batch, _, length, _ = q.shape
    mask = mask.expand(batch, length)
    real = mask.sum(1)
    starts = F.pad(torch.stack([real, length - real], dim=1).flatten().cumsum(0), (1, 0)).int()  # (2 B + 1,)
    places = torch.where(mask, starts[:-1:2, None] + mask.cumsum(1), starts[1::2, None] + (~mask).cumsum(1))
    places = places.flatten() - 1  # where each token goes, (B · L,)
    sources = torch.empty_like(places).scatter_(0, places, torch.arange(len(places), device=q.device))
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1).index_select(0, sources) for tensor in (q, k, v))  # (B · L, H, P)
    y = kernel(q, k, v, starts, starts, length, length).index_select(0, places)
    return zero_masked(y.unflatten(0, (batch, length)).transpose(1, 2), mask)
