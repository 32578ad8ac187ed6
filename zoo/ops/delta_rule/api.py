"""The scan of Gated DeltaNet."""

import torch.nn.functional as F
from torch import Tensor

from zoo.ops.delta_rule import chunk, fla, reference
from zoo.ops.dispatch.backends import torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Op
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.gla.api import GLA


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    min_g: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The output `y_t = S_tᵀ q_t`, and the final state of the gated delta rule:

        S_t = (I − β_t k_t k_tᵀ) diag(exp(g_t)) S_{t−1} + β_t k_t v_tᵀ

    `q` and `k` are (B, H, L, N), with keys no longer than 1, and `beta` is (B, H, L, 1). The rest is as in `chunk_gla`.
    """
    y, state = run(DELTA_RULE, backend, v=v, q=q, k=k, beta=beta, g=g, state=initial_state, min_g=min_g)
    return y, state


def _make_valid(call: Call) -> Call:
    return GLA.make_valid(call).replace(k=F.normalize(call["k"], dim=-1), beta=call["beta"].sigmoid())


DELTA_RULE = Op(
    "delta_rule",
    inputs=("v", "q", "k", "beta", "g", "state"),
    reference=reference.recurrent_delta_rule,
    backends=(triton_backend(lambda call: fla.scan, fla.why_unsupported), torch_backend(chunk.scan)),
    empty_outputs=GLA.empty_outputs,
    case=GLA.case,
    per_sample=("v", "q", "k", "beta", "g", "state"),
    checked_part=sliced_along(v=2, q=2, k=2, beta=2, g=2),
    make_valid=_make_valid,
)
