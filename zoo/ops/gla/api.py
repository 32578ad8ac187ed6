"""The scan of gated linear attention, which also serves Mamba-2, RetNet and Performer."""

from torch import Tensor

from zoo.ops.dispatch.backends import torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Case, Op, Outputs, flags
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.gla import chunk, fla, reference
from zoo.ops.precision import working_dtype


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    min_g: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The output and the final state of `S_t = diag(exp(g_t)) S_{t−1} + k_t v_tᵀ` and `y_t = S_tᵀ q_t`.

    `q`, `k` and the log-decay `g` (at most 0) broadcast to (B, G, L, N), and have all L positions. `v` and the output
    are (B, G, L, P), and a state is (B, G, N, P). The results have at least float32. A known bound `min_g` allows
    longer blocks.
    """
    y, state = run(GLA, backend, v=v, q=q, k=k, g=g, state=initial_state, min_g=min_g)
    return y, state


def _empty_outputs(call: Call) -> Outputs:
    v, dtype = call["v"], working_dtype(*(call[name] for name in ("q", "k", "v", "g")))
    batch, heads, _, width = v.shape
    return v.new_empty(v.shape, dtype=dtype), v.new_empty(batch, heads, call["q"].shape[-1], width, dtype=dtype)


def _case(call: Call) -> Case:
    _, heads, length, width = call["v"].shape
    words = flags(scalar_decay=call["g"].shape[-1] == 1, bounded=call["min_g"], state=call["state"])
    return Case(" ".join([f"{heads}-heads", f"N={call['q'].shape[-1]}", *words]), heads * width, length)


GLA = Op(
    "gla",
    inputs=("v", "q", "k", "g", "state"),
    reference=reference.recurrent_gla,
    backends=(triton_backend(lambda call: fla.scan, fla.why_unsupported), torch_backend(chunk.scan)),
    empty_outputs=_empty_outputs,
    case=_case,
    per_sample=("v", "q", "k", "g", "state"),
    checked_part=sliced_along(v=2, q=2, k=2, g=2),
    make_valid=lambda call: call.replace(g=-call["g"].abs() / 16),
)
