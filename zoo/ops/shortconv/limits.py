"""Say which calls are too wide for the GPU kernels of the short convolution."""

from zoo.ops.dispatch import hardware
from zoo.ops.dispatch.op import Call
from zoo.ops.launching import next_power_of_2

MAX_NORM_WIDTH = 8192  # a program holds whole rows
STAGES = 3  # of the loop over positions. The rows of all but one wait in shared memory
SCRATCH_BYTES = 1024  # for the sums across warps


def why_too_wide(call: Call) -> str | None:
    if call["then"] != "norm":
        return None
    width, limit = call["x"].shape[2], hardware.shared_memory_bytes(call["x"].device)
    if width > MAX_NORM_WIDTH:
        return f"it normalises up to {MAX_NORM_WIDTH:,} channels, not {width:,}"
    if limit is not None and (needed := _shared_bytes_of_norm(call)) > limit:
        return f"a norm of {width:,} channels needs {needed:,} bytes of shared memory, and this GPU has {limit:,}"
    return None


def _shared_bytes_of_norm(call: Call) -> int:
    """Count a row of `x` for each waiting stage, beside a row of `add` or of the gradient."""
    x, add = call["x"], call["add"]
    per_stage = x.element_size() + max(x.element_size(), 0 if add is None else add.element_size())
    per_channel = (STAGES - 1) * per_stage + 4  # Triton may also pass a row of float32 from one layout to another
    return next_power_of_2(x.shape[2]) * per_channel + SCRATCH_BYTES
