"""Run the scan of gated linear attention, which also serves Mamba-2, RetNet and Performer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Case, Op, Outputs, flags
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.gla import chunk, fla, reference
from zoo.ops.precision import working_dtype
from zoo.ops.shapes import check_shapes, check_signal

ABOUT_V = "v as (batch, heads, length, channels)"


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    reverse: bool = False,
    min_g: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run the scan of gated linear attention, and return the output and the final state, in at least float32.

        S_t = diag(exp(g_t)) S_{t−1} + k_t v_tᵀ,    y_t = S_tᵀ q_t

    `v` and the output are (B, H, L, P), and a state is (B, H, N, P). `q`, `k` and the log-decay `g`, which is at most
    0, are (B, H, L, N), with size 1 along any axis that they share. With `reverse`, the scan runs from the last
    position to the first. A known lower bound `min_g` lets the torch backend take longer blocks.
    """
    y, state = run(GLA, backend, **checked(q, k, v, g, initial_state), reverse=reverse, min_g=min_g)
    return y, state


def checked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, state: Tensor | None) -> dict[str, Tensor | None]:
    """Check the inputs of a scan. Expand `q`, `k` and `g` to all positions, and `q` and `k` to the state size."""
    check_signal("v", v, "batch, heads, length, channels")
    for name, tensor in (("q", q), ("k", k), ("g", g)):
        check_signal(name, tensor, "batch, heads, length, state size")
    (batch, heads, length, width), size = v.shape, next((t.shape[3] for t in (q, k, g) if t.shape[3] != 1), 1)
    shape = (batch, heads, length, size)
    check_shapes(v, ABOUT_V, may_share=True, q=(q, shape), k=(k, shape), g=(g, shape))
    check_shapes(v, ABOUT_V, initial_state=(state, (batch, heads, size, width)))
    q, k, g = q.expand(-1, -1, length, size), k.expand(-1, -1, length, size), g.expand(-1, -1, length, -1)
    return {"v": v, "q": q, "k": k, "g": g, "state": state}


def either_way(scan: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Give the option `reverse` to a scan that lacks it. Its last input is the state."""

    def form(*inputs: Any, reverse: bool, min_g: float | None) -> Outputs:
        if not reverse:
            return scan(*inputs, min_g=min_g)
        y, state = scan(*(signal.flip(2) for signal in inputs[:-1]), inputs[-1], min_g=min_g)
        return y.flip(2), state

    return form


def _empty_outputs(call: Call) -> Outputs:
    v, dtype = call["v"], working_dtype(*(call[name] for name in ("q", "k", "v", "g")))
    batch, heads, length, width = v.shape
    y = v.new_empty(batch, length, heads, width, dtype=dtype).transpose(1, 2)
    return y, v.new_empty(batch, heads, call["q"].shape[-1], width, dtype=dtype)


def _case(call: Call) -> Case:
    _, heads, length, width = call["v"].shape
    words = flags(scalar_decay=call["g"].shape[-1] == 1, bounded=call["min_g"], state=call["state"])
    return Case(" ".join([f"{heads}-heads", f"N={call['q'].shape[-1]}", *words]), heads * width, length)


GLA = Op(
    "gla",
    inputs=("v", "q", "k", "g", "state"),
    reference=either_way(reference.recurrent_gla),
    backends=(
        numba_backend(late("zoo.ops.gla.cpu:GLA")),
        triton_backend(lambda call: either_way(fla.scan), fla.why_unsupported),
        torch_backend(either_way(chunk.scan)),
    ),
    empty_outputs=_empty_outputs,
    case=_case,
    per_sample=("v", "q", "k", "g", "state"),
    checked_part=sliced_along(v=2, q=2, k=2, g=2),
    make_valid=lambda call: call.replace(g=-call["g"].abs() / 16),
)
