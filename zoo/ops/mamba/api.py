"""Run Mamba's selective scan, in which every channel has its own decays."""

from functools import partial

from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Case, Op, Outputs, flags
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.mamba import native, reference
from zoo.ops.precision import working_dtype
from zoo.ops.shapes import check_shapes, check_signal

MAX_STATE_SIZE = 256  # a warp holds a channel's states


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    *,
    delta_softplus: bool = False,
    causal: bool = True,
    initial_state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run Mamba's scan, and return the output, in the dtype of `u`, and the final state, in at least float32.

    For each channel:

        s_t = exp(delta_t A) ⊙ s_{t−1} + delta_t u_t B_t
        y_t = (C_t · s_t + D u_t) SiLU(z_t)

    `u`, `delta` and `z` are (batch, L, E); `A` (at most 0) is (E, N); `B` and `C` are (batch, L, N); `D` is (E,);
    a state is (batch, E, N). Unless `causal`, a second scan from the end adds what lies after each position.
    """
    check_signal("u", u, "batch, length, channels")
    check_signal("A", A, "channels, state size")
    for name, tensor, last in (("delta", delta, "channels"), ("B", B, "state size"), ("C", C, "state size")):
        check_signal(name, tensor, f"batch, length, {last}")
    (batch, length, width), size, about = u.shape, A.shape[1], "u as (batch, length, channels)"
    check_shapes(u, about, delta=(delta, u.shape), A=(A, (width, size)), D=(D, (width,)), z=(z, u.shape))
    check_shapes(u, about, B=(B, (batch, length, size)), C=(C, (batch, length, size)))
    check_shapes(u, about, initial_state=(initial_state, (batch, width, size)))
    shared = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "z": z, "softplus": delta_softplus}
    y, state = run(SCAN, backend, **shared, D=D, state=initial_state, reverse=False)
    if not causal:
        y = y + run(SCAN, backend, **shared, reverse=True)[0]
    return y, state


def _empty_outputs(call: Call) -> Outputs:
    u, dtype = call["u"], working_dtype(*(call[name] for name in ("u", "delta", "A", "B", "C")))
    return u.new_empty(u.shape), u.new_empty(u.shape[0], *call["A"].shape, dtype=dtype)


def _case(call: Call) -> Case:
    _, length, width = call["u"].shape
    words = flags(skip=call["D"], gate=call["z"], state=call["state"], **call.options)
    return Case(" ".join([f"N={call['A'].shape[1]}", *words]), width, length)


def _why_too_large(call: Call) -> str | None:
    size = call["A"].shape[1]
    return f"it takes a state size up to {MAX_STATE_SIZE}, not {size}" if size > MAX_STATE_SIZE else None


def _with_decays(call: Call) -> Call:
    delta = call["delta"] - 3 if call["softplus"] else call["delta"].abs() / 16
    return call.replace(delta=delta, A=-call["A"].abs())


SCAN = Op(
    "selective_scan",
    inputs=("u", "delta", "A", "B", "C", "D", "z", "state"),
    reference=partial(reference.fused, reference.by_steps),
    backends=(
        numba_backend(late("zoo.ops.mamba.cpu:SCAN")),
        triton_backend(late("zoo.ops.mamba.launch:SCAN"), _why_too_large),
        torch_backend(partial(reference.fused, native.scan)),
    ),
    empty_outputs=_empty_outputs,
    has_countable_torch_form=False,
    case=_case,
    per_sample=("u", "delta", "B", "C", "z", "state"),
    checked_part=sliced_along(u=1, delta=1, B=1, C=1, z=1),
    make_valid=_with_decays,
)
