"""Run the scan of Gated DeltaNet, and declare its backends."""

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.delta import chunk, fla, reference
from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Op
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.gla.api import ABOUT_V, GLA, checked, either_way
from zoo.ops.shapes import check_shapes, check_signal


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    min_g: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule, and return the output and the final state, in at least float32.

        S_t = (I − β_t k_t k_tᵀ) diag(exp(g_t)) S_{t−1} + β_t k_t v_tᵀ,    y_t = S_tᵀ q_t

    `beta` is (B, H, L, 1), from 0 to 2, and the keys must be no longer than 1. Above 1, a transition has a negative
    eigenvalue. The other arguments are those of `chunk_gla`.
    """
    inputs, shape = checked(q, k, v, g, initial_state), (*v.shape[:3], 1)
    check_signal("beta", beta, "batch, heads, length, 1")
    check_shapes(v, ABOUT_V, may_share=True, beta=(beta, shape))
    y, state = run(DELTA_RULE, backend, **inputs, beta=beta.expand(shape), reverse=reverse, min_g=min_g)
    return y, state


def _make_valid(call: Call) -> Call:
    return GLA.make_valid(call).replace(k=F.normalize(call["k"], dim=-1), beta=call["beta"].sigmoid())


DELTA_RULE = Op(
    "delta_rule",
    inputs=("v", "q", "k", "beta", "g", "state"),
    reference=either_way(reference.recurrent_delta_rule),
    backends=(
        numba_backend(late("zoo.ops.gla.cpu:DELTA_RULE")),
        triton_backend(lambda call: either_way(fla.scan), fla.why_unsupported),
        torch_backend(either_way(chunk.scan)),
    ),
    empty_outputs=GLA.empty_outputs,
    case=GLA.case,
    per_sample=("v", "q", "k", "beta", "g", "state"),
    checked_part=sliced_along(v=2, q=2, k=2, beta=2, g=2),
    make_valid=_make_valid,
)
