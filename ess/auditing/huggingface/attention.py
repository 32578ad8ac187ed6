"""Capture softmax attention of any family: grouped, windowed, chunked or latent.

The weights and the values are taken where they are multiplied, and the pattern from the scores that are masked.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ess.operators import AttentionWeights
from ess.realization import Realization

SOFTMAXES = (torch.softmax, Tensor.softmax, F.softmax)
PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)

OnAttention = Callable[[Tensor, Tensor, Tensor], None]  # the weights, the scores before the softmax, and the values


class AttentionWatcher(TorchFunctionMode):
    """An AttentionWatcher reports each attention that runs.

    The tensors' axes are the model's own, with (queries, keys) last.
    """

    def __init__(self, report: OnAttention) -> None:
        super().__init__()
        self.report = report
        self.latest: tuple[Tensor, Tensor] | None = None  # a softmax's scores and result, until they meet values

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            self._on_fused(*args, **(kwargs or {}))
        elif func in SOFTMAXES and args and result.ndim >= 3:
            self.latest = args[0], result
        elif func in PRODUCTS and len(args) == 2:
            self._on_product(*args)
        elif func is torch.einsum and len(args) == 3 and isinstance(args[0], str):
            self._on_einsum(*args)
        return result

    def _on_product(self, weights: Tensor, values: Tensor) -> None:
        if self.latest is None or weights.ndim < 3:
            return
        scores, probs = (tensor[..., : weights.shape[-1]] for tensor in self.latest)  # a sink is a further column
        is_alike = probs.shape[-2:] == weights.shape[-2:] and probs.numel() == weights.numel()
        if is_alike and torch.allclose(probs.to(weights.dtype).reshape(weights.shape), weights, equal_nan=True):
            self.latest = None
            self.report(weights, scores.reshape(weights.shape), values)

    def _on_einsum(self, equation: str, weights: Tensor, values: Tensor) -> None:
        weight_axes, value_axes = equation.replace(" ", "").partition("->")[0].split(",")
        own = [axis for axis in value_axes if axis not in weight_axes]
        order = [*weight_axes[:-2], weight_axes[-1], *own]
        if sorted(order) == sorted(value_axes) and len(own) == 1 and "." not in equation:
            self._on_product(weights, values.permute([value_axes.index(axis) for axis in order]))

    def _on_fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        if enable_gqa:
            key, value = (tensor.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for tensor in (key, value))
        dtype = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(dtype) * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.to(dtype).mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None:
            if attn_mask.is_floating_point():
                scores, attn_mask = scores.add_(attn_mask), ~_is_masked(attn_mask)
            scores.masked_fill_(~attn_mask, torch.finfo(scores.dtype).min)
        self.report(scores.softmax(-1), scores, value)


def obstacle(weights: Tensor, batch: int) -> str | None:
    """Say why these weights are not a matrix along the sequence, or return None if they are one."""
    if weights.shape[-1] != weights.shape[-2]:
        return "its queries and keys differ in number, as in cross-attention, or in attention by bands or blocks"
    if weights.ndim > 4 or (len(weights) != batch if weights.ndim == 4 else len(weights) % batch):
        return "it attends within blocks, which it folds into the batch"
    return None


def realization(weights: Tensor, scores: Tensor, values: Tensor, batch: int, mask: Tensor | None) -> Realization:
    """Build an operator for each query head. Padding is what no query may see, or what the input's `mask` hides."""
    length = weights.shape[-1]
    values = values.expand(*weights.shape[:-2], -1, -1).reshape(batch, -1, length, values.shape[-1])
    visible = ~_is_masked(scores).reshape(batch, -1, length, length).all(1)
    real = visible.any(1)
    if mask is not None and mask.shape == real.shape:  # XLNet lets padding see itself
        real = real & mask.to(real.device)
    op = AttentionWeights(weights.reshape(batch, -1, length, length), visible, mask=None if real.all() else real)
    return Realization({"main": (op, values)}, itemgetter("main"))


def _is_masked(scores: Tensor) -> Tensor:
    return scores <= (-3e4 if scores.dtype == torch.float16 else -1e8)
