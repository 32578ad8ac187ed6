"""Cut a large call down to a size that a trial can repeat in float64."""

from collections.abc import Callable

from zoo.ops.dispatch.op import Call

MAX_POINTS = 2**24  # in the first input: enough to fill a GPU, and little beside its memory
ALIGNMENT = 16  # Triton compiles anew for a size that changes in whether this divides it


def sliced_along(**axes: int) -> Callable[[Call], Call]:
    """Return a function that cuts a call to about `MAX_POINTS` along these axes, which must all have the same size."""

    def cut(call: Call) -> Call:
        size = call.first.shape[axes[call.op.inputs[0]]]
        fitting = size * MAX_POINTS // call.first.numel()
        kept = max(fitting // ALIGNMENT, 1) * ALIGNMENT + size % ALIGNMENT
        if kept >= size:
            return call
        present = {name: tensor for name, tensor in call.tensors().items() if name in axes}
        return call.replace(**{name: tensor.narrow(axes[name], 0, kept).clone() for name, tensor in present.items()})

    return cut
