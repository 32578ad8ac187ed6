"""What the GPU kernels of the short convolution cannot take."""

from zoo.ops.dispatch.op import Call

MAX_NORM_WIDTH = 8192  # a program holds whole rows


def why_too_wide(call: Call) -> str | None:
    width = call["x"].shape[2]
    if call["then"] == "norm" and width > MAX_NORM_WIDTH:
        return f"it normalises up to {MAX_NORM_WIDTH:,} channels, not {width:,}"
    return None
