"""Short convolutions.

`weight` is `nn.Conv1d`'s, `past` of its taps read earlier positions, and masked inputs count as zeros.
"""

from functools import partial

from torch import Tensor

from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Case, Op, Outputs, Passes, flags
from zoo.ops.short_conv import reference
from zoo.ops.short_conv.native import by_conv2d

MAX_NORM_WIDTH = 8192  # a program holds whole rows


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    past: int,
    mask: Tensor | None,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`conv(x)`, or `SiLU(conv(x))`."""
    return run(SHORT_CONV, backend, x, mask, weight, bias, None, None, None, past=past, then="silu" if silu else "")[0]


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
    return run(SHORT_CONV, backend, streams, mask, weight, bias, None, None, None, **options)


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
    """`LayerNorm(conv(x or |x|)) + add`, and zero where masked. `add` is (L, C)."""
    return run(SHORT_CONV, backend, x, mask, weight, bias, gain, shift, add, past=past, then="norm", take_abs=take_abs)[
        0
    ]


def _load_kernel(*inputs: Tensor | None, **options: object) -> Passes:
    from zoo.ops.short_conv.launch import SHORT_CONV

    return SHORT_CONV


def _empty_outputs(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *others: object,
    then: str,
    with_values: bool = False,
    **options: object,
) -> Outputs:
    count, width = (2 + with_values, len(weight) // 3) if then == "gates" else (1, len(weight))
    return tuple(x.new_empty(x.shape[0], x.shape[1], width) for _ in range(count))


def _case(x: Tensor, mask: Tensor | None, weight: Tensor, *others: Tensor | None, then: str, **options: int) -> Case:
    words = flags(masked=mask, abs=options.get("take_abs"), add=others[-1], values=options.get("with_values"))
    return Case(" ".join([then or "plain", f"{weight.shape[-1]}-taps", *words]), x.shape[2], x.shape[1])


def _obstacle(x: Tensor, mask: Tensor | None, weight: Tensor, *others: object, then: str, **options: int) -> str | None:
    if then == "norm" and x.shape[2] > MAX_NORM_WIDTH:
        return f"it normalises up to {MAX_NORM_WIDTH:,} channels, not {x.shape[2]:,}"
    return None


SHORT_CONV = Op(
    "short_conv",
    reference=partial(reference.fused, reference.by_shifts),
    torch=partial(reference.fused, by_conv2d),
    load_kernel=_load_kernel,
    empty_outputs=_empty_outputs,
    case=_case,
    obstacle=_obstacle,
    per_sample=(0, 1),
    is_traceable=True,
)
