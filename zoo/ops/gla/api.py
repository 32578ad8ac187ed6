"""The scan of gated linear attention, which also serves Mamba-2, RetNet and Performer."""

from torch import Tensor

from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Case, Op, Outputs, flags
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
    y, state = run(GLA, backend, v, q, k, g, initial_state, min_g=min_g)
    return y, state


def _empty_outputs(v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None) -> Outputs:
    (batch, groups, _, width), dtype = v.shape, working_dtype(q, k, v, g)
    return v.new_empty(v.shape, dtype=dtype), v.new_empty(batch, groups, q.shape[-1], width, dtype=dtype)


def _case(v: Tensor, q: Tensor, k: Tensor, g: Tensor, state: Tensor | None, *, min_g: float | None) -> Case:
    words = [
        f"{v.shape[1]}-heads",
        f"N={q.shape[-1]}",
        *flags(scalar_decay=g.shape[-1] == 1, bounded=min_g, state=state),
    ]
    return Case(" ".join(words), v.shape[1] * v.shape[3], v.shape[2])


GLA = Op(
    "gla",
    reference=reference.recurrent_gla,
    torch=chunk.scan,
    load_kernel=lambda *inputs, min_g: fla.scan,
    empty_outputs=_empty_outputs,
    case=_case,
    obstacle=fla.obstacle,
    per_sample=(0, 1, 2, 3, 4),
    make_valid=lambda v, q, k, g, state, min_g: (v, q, k, -g.abs() / 16, state),
)
