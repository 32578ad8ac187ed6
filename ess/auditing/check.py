"""Check that a layer's `realize` reproduces the output of its `forward`."""

import torch
from torch import Tensor

from ess.metrics import as_operator
from ess.operators import StateSpace
from ess.realization import Realization

TOLERANCE, HALF_TOLERANCE = 5e-3, 0.05  # relative. A GPU may round float32 products to TF32
MAX_ENTRIES = 2**31  # the most entries that an operator's matrices may have and still be checked


def is_checkable(realization: Realization) -> bool:
    """Test whether the realization's operators are small enough to apply in seconds."""
    operators = [as_operator(op) for op, _ in realization.branches.values()]
    return all(isinstance(op, StateSpace) or op.batch * op.groups * op.length**2 <= MAX_ENTRIES for op in operators)


def disagreement(realization: Realization, output: Tensor, mask: Tensor | None = None) -> str | None:
    """Say how the realization differs from the layer's output at the real positions, or return None if they agree."""
    mixed = {}
    for name, (op, values) in realization.branches.items():
        y = as_operator(op).apply(values)
        mixed[name] = y if y.is_complex() else y.to(values.dtype)
    rebuilt = realization.readout(mixed)
    rebuilt = rebuilt[0] if isinstance(rebuilt, tuple | list) else rebuilt
    if rebuilt.shape != output.shape:
        return f"its operators give the shape {tuple(rebuilt.shape)}, and the layer {tuple(output.shape)}"
    mask = next((op.mask for op, _ in realization.branches.values() if getattr(op, "mask", None) is not None), mask)
    if mask is not None and mask.shape == output.shape[:2] and not mask.is_floating_point():
        rebuilt, output = rebuilt[mask.bool()], output[mask.bool()]
    dtypes = {output.dtype, *(values.dtype for _, values in realization.branches.values())}
    wide = torch.promote_types(output.dtype, torch.float32)
    error = (rebuilt - output.to(wide)).norm() / output.to(wide).norm().clamp(min=1e-30)
    tolerance = HALF_TOLERANCE if dtypes & {torch.float16, torch.bfloat16} else TOLERANCE
    if output.isfinite().all() and not error <= tolerance:  # an operator that is not finite is named later
        return f"its operators do not give its output, and are off by {float(error):.1%}"
    return None
