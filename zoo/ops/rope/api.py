"""Apply rotary position embeddings (RoPE) to (B, L, H, P)."""

import torch
from torch import Tensor

from zoo.ops.constants import device_constant
from zoo.ops.dispatch.backends import late, torch_backend, triton_backend
from zoo.ops.dispatch.choice import is_traced, run
from zoo.ops.dispatch.op import Call, Case, Op
from zoo.ops.dispatch.slices import sliced_along
from zoo.ops.launching import next_power_of_2
from zoo.ops.precision import widest_dtype, working_dtype

BASE = 10_000.0
TABLE = 1024


def apply_rope(x: Tensor, start: int = 0, backend: str = "auto") -> Tensor:
    """Rotate channels p and p + P/2 by the angle `position · BASE^(−2p/P)`. Positions count from `start`."""
    if x.shape[-1] % 2:  # the last channel has no partner
        return torch.cat([apply_rope(x[..., :-1], start, backend), x[..., -1:]], dim=-1) if x.shape[-1] > 1 else x
    count, half, dtype = x.shape[1], x.shape[-1] // 2, working_dtype(x)
    if is_traced(x):
        first, (cos, sin) = start, _turns(x.device, start, start + count, half, dtype)
    else:  # a table starts at a multiple of `TABLE`, so a late token does not pay for all positions before it
        first = start - start % TABLE
        cos, sin = _cached_turns(
            x.device, first, first + max(next_power_of_2(start + count - first), TABLE), half, dtype
        )
    cos, sin = cos.narrow(0, start - first, count), sin.narrow(0, start - first, count)
    return run(ROPE, backend, x=x, cos=cos, sin=sin)[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate channels p and p + P/2 by the angles whose `cos` and `sin` are given, each (L, P / 2)."""
    cos, sin = torch.cat([cos, cos], dim=-1)[:, None], torch.cat([-sin, sin], dim=-1)[:, None]
    return (x * cos + x.roll(x.shape[-1] // 2, -1) * sin).to(x.dtype)


def _turns(device: torch.device, start: int, stop: int, half: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # In float32, the angles of far positions would be off by a hundredth of a radian.
    exact = widest_dtype(device)
    speeds = BASE ** -(torch.arange(half, device=device, dtype=exact) / half)
    angles = torch.arange(start, stop, device=device, dtype=exact)[:, None] * speeds
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _case(call: Call) -> Case:
    _, length, heads, width = call["x"].shape
    return Case(f"{heads}-heads", heads * width, length)


_cached_turns = device_constant(_turns)
ROPE = Op(
    "rope",
    inputs=("x", "cos", "sin"),
    reference=rotate,
    backends=(triton_backend(late("zoo.ops.rope.kernel:ROPE")), torch_backend(rotate)),
    empty_outputs=lambda call: (call["x"].new_empty(call["x"].shape),),
    constants=("cos", "sin"),
    is_traceable=True,
    case=_case,
    per_sample=("x",),
    checked_part=sliced_along(x=1, cos=0, sin=0),
)
