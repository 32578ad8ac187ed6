"""Capture recurrences. Each family's file in `transformers` has a copy of the function that runs its scan.

An adapter takes that function's arguments, and returns a realization of its result.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ess.operators import DeltaRule, Recurrence, SelectiveScan
from ess.realization import Realization


def mamba(
    mask: Tensor | None,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *unused: Any,
    **others: Any,
) -> Realization:
    """Realize the scan of Mamba, FalconMamba, Jamba and Zamba. The signals are (B, E, L), and `B` and `C` (B, N, L)."""
    step = dt.float() if delta_bias is None else dt.float() + delta_bias[:, None]
    op = SelectiveScan(F.softplus(step) if delta_softplus else step, A, B.mT, C.mT, D, causal=True, mask=mask)
    return Realization(
        {"main": (op, hidden_states[..., None])},
        lambda mixed: (mixed["main"][..., 0] * (1 if z is None else F.silu(z))).mT,
    )


def mamba2(
    mask: Tensor | None,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    *unused: Any,
    **others: Any,
) -> Realization:
    """Realize the scan of Mamba-2 and its hybrids. The values are (B, L, H, P), and `B` and `C` (B, L, groups, N)."""
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    key, query = (_by_head(features, hidden_states.shape[2]) for features in (B, C))
    op = Recurrence(query, key, A[None, :, None, None], step=step.mT, skip=D, mask=mask)
    return Realization({"main": (op, hidden_states.transpose(1, 2))}, _heads_last)


def delta_rule(
    mask: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *unused: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> Realization:
    """Realize the gated delta rule. `g` is (B, L, H) in Qwen3-Next and its relatives, and (B, L, H, N) in Kimi."""
    query, key = (_by_head(features.float(), value.shape[2]) for features in (query, key))
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    log_decay = (g[..., None] if g.ndim == 3 else g).float().transpose(1, 2)
    op = DeltaRule(query * query.shape[-1] ** -0.5, key, beta.float().mT, log_decay, mask=mask)
    return Realization({"main": (op, value.transpose(1, 2))}, _heads_last)


def _by_head(features: Tensor, heads: int) -> Tensor:
    """Repeat each group's features for its heads: (B, L, groups, N) -> (B, heads or 1, L, N)."""
    groups = features.shape[2]
    return (features if groups == 1 else features.repeat_interleave(heads // groups, dim=2)).transpose(1, 2)


def _heads_last(mixed: Any) -> Tensor:
    return mixed["main"].transpose(1, 2)


# By the function's name: its adapter, and the axis of its result along which the positions lie.
ADAPTERS: dict[str, tuple[Callable[..., Realization], int]] = {
    "mamba_selective_scan": (mamba, 2),
    "mamba2_chunk_scan": (mamba2, 1),
    "torch_chunk_gated_delta_rule": (delta_rule, 1),
    "chunk_kimi_delta_attention": (delta_rule, 1),
}
