"""Run short convolutions, alone or fused with SiLU, gates or a norm.

`weight` is `nn.Conv1d`'s, `past` of its taps read earlier positions, and masked inputs count as zeros.
"""

from functools import partial

from torch import Tensor

from zoo.ops.dispatch.backends import late, numba_backend, torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Case, Op, Outputs, flags
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.shapes import as_bool_mask, check_shapes, check_signal
from zoo.ops.shortconv import reference
from zoo.ops.shortconv.limits import why_too_wide
from zoo.ops.shortconv.native import by_conv2d
from zoo.utils.errors import InputError


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    past: int | None = None,
    mask: Tensor | None = None,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Convolve each channel of (B, L, D) with a few taps: `y[t] = bias + Σ_k weight[k] x[t − past + k]`.

    `weight` is (D, taps), or (D, 1, taps) as in a depthwise `nn.Conv1d`. By default `past` is `taps − 1`, which is
    causal. Positions where `mask`, (B, L), is False count as zeros. With `silu`, the result goes through SiLU.
    """
    check_signal("x", x, "batch, length, channels")
    is_flat, width = getattr(weight, "ndim", 2) == 2, x.shape[2]
    check_signal("weight", weight, "channels, taps" if is_flat else "channels, 1, taps")
    taps = weight.shape[-1]
    shape = (width, taps) if is_flat else (width, 1, taps)
    check_shapes(x, "x as (batch, length, channels)", weight=(weight, shape), bias=(bias, (width,)))
    weight = weight[:, None] if is_flat else weight
    bias, past = weight.new_zeros(width) if bias is None else bias, taps - 1 if past is None else past
    if not 0 <= past < taps:
        raise InputError(
            f"past counts the taps that read earlier positions, so it is from 0 to {taps - 1}, not {past}."
        )
    return plain_short_conv(x, weight, bias, past=past, mask=as_bool_mask(x, mask), silu=silu, backend=backend)


def plain_short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    past: int,
    mask: Tensor | None,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Apply `short_conv` to the arguments of a layer, which need no checks."""
    return run(SHORT_CONV, backend, x=x, mask=mask, weight=weight, bias=bias, past=past, then="silu" if silu else "")[0]


def gated_short_conv(
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    past: int,
    mask: Tensor | None,
    post_gate: int,
    with_values: bool = False,
    backend: str = "auto",
) -> Outputs:
    """Convolve three streams causally: two gates, of which number `post_gate` is the outer one, and then the values.

    Returns the outer gate and the gated values, which are zero where masked. `with_values` adds the values as they
    came, so that their gradient joins that of the streams inside the kernel.
    """
    options = {"past": past, "then": "gates", "post_gate": post_gate, "with_values": with_values}
    return run(SHORT_CONV, backend, x=streams, mask=mask, weight=weight, bias=bias, **options)


def normed_short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    gain: Tensor,
    shift: Tensor,
    past: int,
    mask: Tensor | None,
    take_abs: bool = False,
    add: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return `LayerNorm(conv(x)) + add`, and zero where masked. `take_abs` convolves `|x|`. `add` is (L, C)."""
    inputs = {"x": x, "mask": mask, "weight": weight, "bias": bias, "gain": gain, "shift": shift, "add": add}
    return run(SHORT_CONV, backend, **inputs, past=past, then="norm", take_abs=take_abs)[0]


def _empty_outputs(call: Call) -> Outputs:
    x, count, width = call["x"], 1, len(call["weight"])
    if call["then"] == "gates":
        count, width = 2 + call["with_values"], width // 3
    return tuple(x.new_empty(x.shape[0], x.shape[1], width) for _ in range(count))


def _case(call: Call) -> Case:
    (_, length, width), options = call["x"].shape, call.options
    words = flags(masked=call["mask"], abs=options.get("take_abs"), add=call["add"], values=options.get("with_values"))
    return Case(" ".join([call["then"] or "plain", f"{call['weight'].shape[-1]}-taps", *words]), width, length)


SHORT_CONV = Op(
    "short_conv",
    inputs=("x", "mask", "weight", "bias", "gain", "shift", "add"),
    reference=partial(reference.fused, reference.by_shifts),
    backends=(
        numba_backend(late("zoo.ops.shortconv.cpu:SHORT_CONV")),
        triton_backend(late("zoo.ops.shortconv.launch:SHORT_CONV"), why_too_wide),
        torch_backend(partial(reference.fused, by_conv2d)),
    ),
    empty_outputs=_empty_outputs,
    is_traceable=True,
    case=_case,
    per_sample=("x", "mask"),
    checked_part=sliced_along(x=1, mask=1, add=0),
)
