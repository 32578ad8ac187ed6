"""Estimate the ESS of any differentiable map of a sequence, from its Jacobian."""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ess.auditing.capture import first_output, left_as_found
from ess.errors import AuditError
from ess.metrics import check_direction
from ess.operators.base import Direction
from ess.spectra.cuts import Cuts, checked_cuts
from ess.spectra.exact import MEMORY
from ess.spectra.jacobian import THOROUGH, Jacobian, at_cuts


def jacobian_ess(
    function: Callable[..., Any],
    x: Tensor,
    *,
    cuts: Cuts = None,
    direction: Direction = "forward",
    mask: Tensor | None = None,
    error: float = 0.01,
    return_error: bool = False,
    memory: int = MEMORY,
    seed: int = 0,
) -> Any:
    """Estimate the entropy-ESS of the block of a function's Jacobian that crosses each cut, as (B, cuts) in float64.

    The figure is a total over all channels. It cannot be compared with `entropy_ess`, which is per channel.

        gru = torch.nn.GRU(16, 12, batch_first=True)
        ess.jacobian_ess(gru, torch.randn(4, 128, 16), cuts=[64])  # at most 12

    Args:
        function: Maps (B, L, D) to (B, L, any width), or to a tuple that starts with that. It is called on batches of
            copies of one sample, so it must take any batch size. A module runs in eval mode, and is left as it was.
        x: The inputs, (B, L, D), in float32 or float64.
        cuts: Positions from 1 to L - 1. None is the middle one. A cut outside a sample gives NaN.
        direction: "forward" is from the past to the future, and "backward" the other way.
        mask: (B, L) bool, True on real tokens. Only those count. A function that has a `mask` argument gets it.
        error: The relative error to aim for. A warning says if it was not reached.
        return_error: Return a pair: the ESS, and the absolute error of each figure.
        memory: The bytes for the work, beyond what the derivatives of one sample need.
        seed: The seed of the random probes.
    """
    _check_arguments(function, x, mask, error, memory)
    check_direction(direction)
    positions = checked_cuts(x.shape[1] // 2 if cuts is None else cuts, x.shape[1])
    real = torch.ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    found = torch.full((2, len(x), len(positions)), torch.nan, dtype=torch.float64)  # figures, and their errors
    with left_as_found(function) if isinstance(function, nn.Module) else nullcontext():
        for sample in (real.sum(1) > 1).nonzero()[:, 0].tolist():
            on_copies = partial(_call, function, {} if mask is None else _mask_keyword(function, real[sample]))
            _check_samples_are_apart(on_copies, x[sample])
            jacobian = Jacobian(on_copies, x[sample], replace(THOROUGH, target=error), int(min(memory, sys.maxsize)))
            found[:, sample] = at_cuts(jacobian, real[sample], positions, direction, seed=(seed, sample))
    values, errors = found.to(x.device)
    if (errors > error * values).any() and not return_error:
        worst = float((errors / values.clamp(min=1)).nan_to_num().max())
        warnings.warn(
            f"The estimate's error is up to {worst:.1%}, above the target of {error:.1%}. "
            "Use float64, or raise memory. return_error=True gives the error of each figure.",
            stacklevel=2,
        )
    return (values, errors) if return_error else values


def _call(function: Callable[..., Any], masks: dict[str, Tensor], copies: Tensor) -> Tensor:
    return first_output(function(copies, **{name: mask.repeat(len(copies), 1) for name, mask in masks.items()}))


def _mask_keyword(function: Callable[..., Any], real: Tensor) -> dict[str, Tensor]:
    """Return the padding mask under the keyword that the function takes, if it takes one.

    In torch's Transformers that is `src_key_padding_mask`, since their `mask` is the attention mask.
    """
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # a built-in function has no signature
        return {}
    if "src_key_padding_mask" in parameters:
        return {"src_key_padding_mask": ~real}
    takes_mask = "mask" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {"mask": real} if takes_mask else {}


def _check_samples_are_apart(on_copies: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """Refuse a function whose output for one sample depends on another, as when it reads (L, B, D)."""
    with torch.enable_grad():  # as for the derivatives, since some layers take a fused path without
        same, other = (on_copies(torch.stack([x, second]).requires_grad_()).detach()[0] for second in (x, -2 * x))
    if (same - other).nan_to_num().abs().max() > 1e-3 * same.nan_to_num().abs().max():
        fix = "Turn dropout off, and build torch's layers with batch_first=True."
        raise AuditError(f"The function's output for one sample depends on other samples, or is random. {fix}")


def _check_arguments(function: Any, x: Tensor, mask: Tensor | None, error: float, memory: int) -> None:
    if not callable(function):
        raise AuditError(f"Expected a function or a module, not a {type(function).__name__}.")
    if getattr(function, "batch_first", True) is False:
        raise AuditError(f"This {type(function).__name__} reads (L, B, D). Build it with batch_first=True.")
    if not (isinstance(x, Tensor) and x.ndim == 3 and x.is_floating_point() and x.shape[1] > 1 and x.numel()):
        got = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise AuditError(f"x must be real numbers, (B, L, D), with at least two tokens, not {got}. Embed ids first.")
    if mask is not None and (mask.shape != x.shape[:2] or mask.is_floating_point()):
        raise AuditError(f"mask must be bool {tuple(x.shape[:2])}, not {mask.dtype} {tuple(mask.shape)}.")
    if not 0 < error < 1:
        raise AuditError(f"error is a share between 0 and 1, such as 0.01, not {error}.")
    if not memory > 0:
        raise AuditError(f"memory must be positive, not {memory}.")
