"""Run the scan of minGRU, HGRN and the RG-LRU, whose state is one number for each channel."""

import torch
from torch import Tensor

from zoo.ops.carry import carry
from zoo.ops.dispatch.backends import late, numba_backend, torch_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Call, Op, Outputs
from zoo.ops.precision import working_dtype


def linear_scan(x: Tensor, g: Tensor, state: Tensor | None, *, reverse: bool, backend: str) -> tuple[Tensor, Tensor]:
    """Return every `h_t = exp(g_t) h_{t−1} + x_t` and the last one, in at least float32.

    `x` and `g` are (B, L, E), and a state is (B, E). With `reverse`, the scan runs from the last position.
    """
    states, last = run(LINEAR_SCAN, backend, x=x, g=g, state=state, reverse=reverse)
    return states, last


def _by_steps(x: Tensor, g: Tensor, state: Tensor | None, *, reverse: bool) -> Outputs:
    dtype, states = working_dtype(x, g), {}
    h = torch.zeros_like(x[:, 0], dtype=dtype) if state is None else state
    for t in range(x.shape[1])[:: -1 if reverse else 1]:
        h = states[t] = g[:, t].to(dtype).exp() * h + x[:, t]
    return torch.stack([states[t] for t in range(x.shape[1])], dim=1), h


def _by_torch(x: Tensor, g: Tensor, state: Tensor | None, *, reverse: bool) -> Outputs:
    x, g = (tensor.to(working_dtype(x, g)).transpose(0, 1) for tensor in (x, g))  # (L, B, E)
    x, g = (x.flip(0), g.flip(0)) if reverse else (x, g)
    states = carry(torch.cat([torch.zeros_like(x[:1]) if state is None else state[None], x]), g.exp())[1:]
    return (states.flip(0) if reverse else states).transpose(0, 1).contiguous(), states[-1].clone()


def _empty_outputs(call: Call) -> Outputs:
    x, dtype = call["x"], working_dtype(call["x"], call["g"])
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[::2], dtype=dtype)


LINEAR_SCAN = Op(
    "linear_scan",
    inputs=("x", "g", "state"),
    reference=_by_steps,
    backends=(numba_backend(late("zoo.ops.scan.cpu:LINEAR_SCAN")), torch_backend(_by_torch)),
    empty_outputs=_empty_outputs,
    has_free_length=False,
)
