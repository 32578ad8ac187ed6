"""Run the loop of a recurrence: in Python, or as one `Scan` of any length in an export to ONNX."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zoo.ops.dispatch.choice import is_onnx_export

Step = Callable[..., tuple[Tensor, Tensor]]


def loop(
    step: Step, state: Tensor, signals: Sequence[Tensor], shared: Sequence[Tensor] = (), *, dim: int
) -> tuple[Tensor, Tensor]:
    """Return the outputs of `state, y = step(state, *signals at t, *shared)` along `dim`, and the final state.

    `step` must keep the shape of the state, and read no tensor that it is not given.
    """
    if is_onnx_export():
        return _as_scan(step, state, signals, shared, dim)
    outputs = []
    for slices in zip(*(signal.unbind(dim) for signal in signals), strict=True):
        state, y = step(state, *slices, *shared)
        outputs.append(y)
    return torch.stack(outputs, dim), state


def _as_scan(
    step: Step, state: Tensor, signals: Sequence[Tensor], shared: Sequence[Tensor], dim: int
) -> tuple[Tensor, Tensor]:
    from torch._higher_order_ops.scan import scan_op

    def body(*tensors: Tensor) -> list[Tensor]:
        # Torch's scan refuses results that share memory with its inputs, or whose strides change.
        return [result.clone(memory_format=torch.contiguous_format) for result in step(*tensors)]

    by_position = [signal.detach().movedim(dim, 0).contiguous() for signal in signals]
    state, y = scan_op(body, [state.detach().contiguous()], by_position, tuple(tensor.detach() for tensor in shared))
    return y.movedim(0, dim), state
