"""Measure a layer that describes no operator by its Jacobian, on as large a sample as the budget allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ess.auditing.plan import Request
from ess.auditing.replay import Call
from ess.errors import AuditError
from ess.operators.base import Direction
from ess.operators.ragged import spans
from ess.reporting.measurement import JacobianMeasurement
from ess.spectra.cuts import distinct_cuts, sampled_cuts
from ess.spectra.jacobian import FINE, QUICK, Block, Jacobian, at_cuts, is_same_output
from ess.spectra.lanczos import Effort

SECONDS = 12.0  # the default budget, for all such layers of a model
SECONDS_PER_PRODUCT, SECONDS_PER_TOKEN, SECONDS_PER_TOKEN_AND_PARAMETER = 1e-4, 1.5e-6, 7e-11  # they add up


class Sample(NamedTuple):
    """A Sample says how many inputs are measured, at how many cuts each, and with what effort."""

    inputs: int
    cuts: int
    effort: Effort


# An even number of cuts is exact for a curve that rises and falls as the ceiling does, whatever their offset.
SAMPLES = (
    *(Sample(inputs, cuts, FINE) for inputs, cuts in ((64, 16), (16, 8), (8, 4), (4, 4))),
    *(Sample(inputs, cuts, QUICK) for inputs, cuts in ((4, 4), (4, 2), (3, 2), (2, 2))),
)


class NotMeasurableError(AuditError):
    """The layer's Jacobian cannot be taken. The report names the layer, and the audit goes on."""


def measure_by_jacobian(
    call: Call, mask: Tensor | None, request: Request, seconds: float, most_seconds: float
) -> list[JacobianMeasurement]:
    """Measure each direction in which something crosses. Aim at `seconds`, and refuse to pass `most_seconds`."""
    with _as_not_measurable():
        x = call.x
    real = _real_positions(call, mask)
    inputs = (real.sum(1) > 1).nonzero()[:, 0].tolist()
    if not inputs:
        raise AuditError("A cut needs a sample of at least two tokens.")
    fixed_cuts = _fixed_cuts(request, x.shape[1])
    parameters = sum(parameter.numel() for parameter in call.module.parameters())
    per_product = SECONDS_PER_PRODUCT + x.shape[1] * (SECONDS_PER_TOKEN + SECONDS_PER_TOKEN_AND_PARAMETER * parameters)

    def cost(sample: Sample) -> float:
        """Return the seconds for one direction."""
        cuts = len(fixed_cuts) if fixed_cuts else min(sample.cuts, x.shape[1] - 1)
        return min(sample.inputs, len(inputs)) * cuts * sample.effort.most_products() * per_product

    if (least := cost(SAMPLES[-1])) > most_seconds:
        raise NotMeasurableError(f"That would take {least:,.0f} s or more. To take it anyway, pass method=jacobian.")
    with _frozen(call.module), _as_not_measurable():
        directions = _directions(_jacobian(call, inputs[0], real, QUICK, request), real[inputs[0]])
        sample = next((one for one in SAMPLES if len(directions) * cost(one) <= seconds), SAMPLES[-1])
        inputs = inputs[: sample.inputs]
        own_spans = list(zip(*(bounds.tolist() for bounds in spans(real[inputs])), strict=True))
        count = min(sample.cuts, x.shape[1] - 1)
        table = [fixed_cuts] * len(inputs) if fixed_cuts else sampled_cuts(count, own_spans, request.seed)
        found: dict[Direction, list[Tensor]] = {direction: [] for direction in directions}
        for n, cuts in zip(inputs, table, strict=True):
            jacobian = _jacobian(call, n, real, sample.effort, request)
            for direction in directions:
                found[direction].append(at_cuts(jacobian, real[n], cuts, direction, seed=(request.seed, n)))
    if all(own.isnan().all() for own in found["forward"]):
        raise AuditError(f"None of the cuts {fixed_cuts} lies inside a sample.")
    return [
        JacobianMeasurement(call.name, direction, x.shape[1], inputs, table, *torch.stack(own, dim=1))
        for direction, own in found.items()
    ]


def _jacobian(call: Call, sample: int, real: Tensor, effort: Effort, request: Request) -> Jacobian:
    jacobian = Jacobian(partial(call.on_copies, sample), call.x[sample], effort, request.memory)
    positions = real[sample].to(jacobian.output.device)
    if not is_same_output(jacobian.output[positions], call.output[sample, positions]):
        raise AuditError("On one sample alone, the layer does not give the output that it gave in the batch.")
    return jacobian


def _directions(jacobian: Jacobian, real: Tensor) -> list[Direction]:
    """Return the directions in which information crosses a cut.

    A layer does not say whether it is causal, so this tries a few neighbouring cuts. One is not enough, because the
    layer may work in chunks.
    """
    positions = real.nonzero()[1:, 0].tolist()
    cuts = positions[len(positions) // 2 :][:3]
    is_causal = all(Block.across(jacobian, real, cut, "backward").is_zero() for cut in cuts)
    return ["forward"] if is_causal else ["forward", "backward"]


def _real_positions(call: Call, mask: Tensor | None) -> Tensor:
    """Return which tokens are real, as (B, L) bool.

    It uses the layer's own mask, or else the model's if that has the layer's length.
    """
    for given in (call.kwargs.get("mask"), mask):
        if isinstance(given, Tensor) and given.shape == call.x.shape[:2] and not given.is_floating_point():
            return given.bool().cpu()
    return torch.ones(call.x.shape[:2], dtype=torch.bool)


def _fixed_cuts(request: Request, length: int) -> list[int] | None:
    if request.cuts is None:
        return None
    return distinct_cuts(None if isinstance(request.cuts, str) else request.cuts, length)


@contextmanager
def _as_not_measurable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's layer may raise anything when it is run alone, or differentiated twice
        cause = str(error) if isinstance(error, AuditError) else f"It failed with {type(error).__name__}: {error}"
        raise NotMeasurableError(cause.partition("\n")[0]) from error


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """Turn off the gradients of the module's weights, which a fused op would otherwise compute in every product."""
    learned = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in learned:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in learned:
            parameter.requires_grad_(True)
