"""Audit a model: measure every operator as well as the budget allows."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from numbers import Integral
from operator import itemgetter
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ess.auditing import by_jacobian, capture, check, huggingface
from ess.auditing.measure import measure
from ess.auditing.plan import Request, distinct_samples, make_plan
from ess.auditing.replay import record_calls
from ess.errors import AuditError
from ess.metrics import as_operator, check_tolerance
from ess.operators import Dense, Operator
from ess.operators.base import Direction
from ess.realization import Realization
from ess.reporting.findings import Picture
from ess.reporting.measurement import Measurement, Method
from ess.reporting.report import Report
from ess.reporting.table import not_measured
from ess.spectra.cuts import Cuts, fixed_state, limits, real_spans
from ess.spectra.exact import BYTES_PER_NUMBER, MEMORY, checked_finite

SECONDS, MAX_SECONDS = 2.5, 90.0
PICTURE_SIZE = 160


def audit(
    model: nn.Module | Operator | Tensor,
    inputs: Any = None,
    *,
    mask: Tensor | None = None,
    cuts: Cuts | Literal["all"] = None,
    channels: int | Literal["all"] | None = None,
    tol: float | Iterable[float] = (1e-3, 1e-2, 1e-1),
    relative: bool = False,
    method: Method | None = None,
    seconds: float | None = None,
    memory: int = MEMORY,
    saturated: float = 0.7,
    collapsed: float = 0.1,
    seed: int = 0,
) -> Report:
    """Measure the effective state-size of every layer that mixes positions.

    A layer that has `realize`, and the attention and scans of a `transformers` model, are measured per channel. Other
    layers, such as a GRU, get only a total, from their Jacobian. So does a whole model in which no layer is known.

    Args:
        model: A module, an operator or a (..., L, L) tensor. It runs on its device, in eval mode, and is left as it
            was.
        inputs: What the model takes: a tensor, a tuple of arguments or a mapping of keywords.
        mask: (B, L) bool, True on real tokens. The model gets it as a keyword, and it applies to each operator of that
            length that has no mask of its own.
        cuts: The positions at which to measure, or "all". None takes as many as the budget allows.
        channels: How many channels of each layer to measure, or "all". None takes as many as the budget allows.
        tol: The thresholds of tolerance-ESS. Tables show the first.
        relative: Take the thresholds as shares of the largest singular value.
        method: `exact`, `estimated` or `windowed`, for the operators that allow it. None chooses by the budget.
            `jacobian` measures every layer by its Jacobian, however long the smallest sample takes.
        seconds: The budget, by a fixed model of two CPU cores, so that the plan is reproducible. None is 2.5, or up to
            90 if the smallest sample needs it. Jacobians have a budget of their own, of the same size, or 12 for None.
        memory: The bytes for the auditor's own work, beside the model's forward pass.
        saturated: A layer reads as saturated from this share of its fixed state.
        collapsed: A layer reads as collapsed up to this share of its fixed state.
        seed: The seed for sampling channels and cuts.
    """
    tols = torch.as_tensor(list(tol) if isinstance(tol, Iterator) else tol, dtype=torch.float64).flatten().tolist()
    cuts = list(cuts) if isinstance(cuts, Iterator) else cuts  # every layer reads them
    request = Request(cuts, channels, method, tols, relative, int(min(memory, sys.maxsize)), int(seed))
    _check_options(request, seconds, saturated, collapsed)
    report = Report(
        name=type(model).__name__,
        measurements=[],
        tols=tols,
        relative=relative,
        picture=None,
        saturated=saturated,
        collapsed=collapsed,
    )
    highest, given_mask = -1.0, mask
    if mask is None and isinstance(inputs, Mapping) and isinstance(inputs.get("mask"), Tensor):
        mask = inputs["mask"]
    with capture.left_as_found(model) if isinstance(model, nn.Module) else nullcontext():
        captured = _capture(model, inputs, given_mask, request.memory)
        if method == "jacobian" and not isinstance(model, nn.Module):
            raise AuditError("method=jacobian needs a module and its inputs. An operator is measured directly.")
        layers, report.unmeasured = [] if method == "jacobian" else captured.layers, dict(captured.unmeasured)
        budget = [total / max(len(layers), 1) for total in (seconds or SECONDS, seconds or MAX_SECONDS)]
        for layer in layers:
            try:
                branches = _checked_branches(layer, mask, report)
                for op, measurement in _measure_layer(layer.name, branches, request, *budget):
                    report.measurements.append(measurement)
                    can_draw = BYTES_PER_NUMBER * op.block_footprint(PICTURE_SIZE, PICTURE_SIZE) <= request.memory
                    if can_draw and measurement.average("entropy") > highest:
                        report.picture, highest = _picture(op, measurement), measurement.average("entropy")
            except ValueError as error:  # an operator's own checks of shapes too
                raise AuditError(f"In {layer.name}: {error}") from error
        _add_jacobians(report, captured, inputs, mask, request, seconds)
    if not report.measurements and not report.jacobians:
        reasons = not_measured(report) or ["The model ran no softmax attention, and no scan that the auditor knows."]
        raise AuditError(" ".join([f"{report.name} has no layer to audit.", *reasons]))
    return report


def _add_jacobians(
    report: Report, captured: capture.Capture, inputs: Any, mask: Tensor | None, request: Request, seconds: float | None
) -> None:
    """Measure the layers that gave no operator, or every layer if the method asks for it."""
    is_asked = request.method == "jacobian"
    without_operator = {name for name, reason in captured.unmeasured.items() if reason != capture.NOT_CALLED}
    modules = {name: module for name, module in captured.mixers.items() if is_asked or name in without_operator}
    calls = record_calls(modules, captured.run_model) if modules else []
    if mask is None and isinstance(inputs, Mapping):
        mask = inputs.get("attention_mask")
    for call in calls:
        most_seconds = math.inf if is_asked else (seconds or MAX_SECONDS) / len(calls)
        try:
            share = (seconds or by_jacobian.SECONDS) / len(calls)
            report.jacobians += by_jacobian.measure_by_jacobian(call, mask, request, share, most_seconds)
            report.unmeasured.pop(call.name, None)
        except by_jacobian.NotMeasurableError as error:
            reasons = [report.unmeasured[call.name]] if call.name in report.unmeasured and not is_asked else []
            cause = str(error).rstrip(".")
            report.unmeasured[call.name] = ", and ".join([*reasons, f"its Jacobian was not taken. {cause}"])
        except AuditError as error:
            raise AuditError(f"In {call.name}: {error}") from error


def _checked_branches(layer: capture.Layer, mask: Tensor | None, report: Report) -> capture.Branches:
    """Return a layer's operators, after checking that they reproduce its output.

    If they do not, return no branches, and note the reason in the report.
    """
    realization = layer.realize()
    branches = capture.branches_of(realization)
    if layer.output is not None:
        if not check.is_checkable(realization):
            report.notes.append(f"The operators of {layer.name} are too large to be checked against its output.")
        elif reason := check.disagreement(realization, layer.output, mask):
            report.unmeasured[layer.name] = reason
            return {}
    return {branch: (_masked(op, mask), width) for branch, (op, width) in branches.items()}


def _capture(model: Any, inputs: Any, mask: Tensor | None, memory: int) -> capture.Capture:
    if not isinstance(model, nn.Module):
        op = as_operator(model)
        if inputs is not None:
            raise AuditError("An operator takes no inputs. Give a mask as mask=.")
        if mask is not None and isinstance(model, Tensor) and model.ndim == 3:
            raise AuditError(
                "A 3D tensor is read as (G, L, L). With a mask, give (B, G, L, L), such as matrix[:, None]."
            )
        if mask is not None and (op.mask is not None or not _covers(mask, op)):
            raise AuditError(f"mask must be bool {op.batch, op.length}, for an operator that has none of its own.")
        realization = Realization({"main": (op, torch.empty(*op.shape[:3], 1, device="meta"))}, itemgetter("main"))
        return capture.Capture([capture.Layer("operator", lambda: realization)], {}, {}, lambda: None)
    if inputs is None:
        raise AuditError("A model's operators depend on its inputs. Give a batch: ess.audit(model, inputs).")
    if huggingface.is_transformers_model(model):
        return huggingface.capture_layers(model, *capture.call_arguments(inputs, mask), memory)
    return capture.capture_layers(model, *capture.call_arguments(inputs, mask))


def _covers(mask: Tensor, op: Operator) -> bool:
    """Test whether `mask` is a padding mask for this operator.

    An additive mask is not, and neither is a mask for another length than the layer's, as after pooling.
    """
    return not mask.is_floating_point() and mask.shape[1:] == (op.length,) and op.batch in (1, len(mask))


def _masked(op: Operator, mask: Tensor | None) -> Operator:
    """Give the model's mask to an operator that has none, if it fits.

    A layer need not hand the mask on to its operator, and a plain tensor cannot carry one.
    """
    return op.masked(mask.bool()) if mask is not None and op.mask is None and _covers(mask, op) else op


def _measure_layer(
    layer: str, branches: capture.Branches, request: Request, seconds: float, most_seconds: float
) -> Iterator[tuple[Operator, Measurement]]:
    work = [(branch, direction) for branch, (op, _) in branches.items() for direction in _directions(op)]
    samples = sum(distinct_samples(branches[branch][0]) for branch, _ in work)
    for branch, direction in work:
        op, width = branches[branch]
        _check_operator(op)
        share = distinct_samples(op) / samples
        plan = make_plan(layer, op, direction, request, share * seconds, share * most_seconds)
        if limits(op, plan.input_cuts or plan.cuts, direction)[0].isnan().all():
            raise AuditError(f"None of the cuts {plan.cuts} lies inside a sample.")
        measurement = Measurement(
            layer=layer,
            branch=branch,
            is_parallel=branch != work[0][0],
            direction=direction,
            kind=op.kind,
            state_size=fixed_state(op),
            length=op.length,
            groups=op.groups,
            width=width,
            **asdict(plan),
            **measure(op, direction, plan, request),
        )
        if isinstance(op, Dense) and op.state_size and _passes_rank(measurement, op.state_size):
            raise AuditError(f"The operator declares state_size={op.state_size}, but its blocks have a higher rank.")
        yield op, measurement


def _passes_rank(one: Measurement, rank: int) -> bool:
    """Test whether the measured blocks exceed `rank` by more than half precision's round-off."""
    return one.max("entropy") > 1.05 * rank or any(own[rank] > 0.02 * own[0] for own in one.spectra if len(own) > rank)


def _directions(op: Operator) -> list[Direction]:
    """Return the directions to measure. A plain matrix is causal if it has only zeros above its diagonal."""
    is_causal = op.causal or (
        isinstance(op, Dense)
        and not any(op.block(slice(row, row + 64), slice(row, None)).triu(1).any() for row in range(0, op.length, 64))
    )
    return ["forward"] if is_causal else ["forward", "backward"]


def _check_operator(op: Operator) -> None:
    if op.length < 2 or not op.batch or (op.mask is not None and op.mask.sum(1).max() < 2):
        raise AuditError("A cut needs a sample of at least two tokens.")
    if op.mask is None:  # this covers the channels that a sample leaves out; masked positions may hold anything
        for tensor in op.tensors():
            largest = (tensor.abs() if tensor.is_complex() else tensor).amax()
            checked_finite(largest[largest != -torch.inf])  # a log-decay may be -inf


def _picture(op: Operator, measurement: Measurement) -> Picture:
    """Cut a square to draw from the channel with the highest ESS, around the middle of the longest sample.

    A complex matrix gives its real part.
    """
    sample = int(measurement.ceiling.nansum(1).argmax())
    channel = measurement.channels[int(measurement.entropy[sample].nanmean(1).argmax())]
    whole, offset = op.sample(sample)
    ((first, end),) = real_spans(whole)
    start = max((first + end - PICTURE_SIZE) // 2, first)
    span = slice(start, min(start + PICTURE_SIZE, end))
    rows = checked_finite(whole.channels([channel]).precise().block(span, span))[0, 0].real.tolist()
    return Picture(measurement.name, channel, offset + start, [[float(f"{x:.2g}") for x in row] for row in rows])


def _check_options(request: Request, seconds: float | None, saturated: float, collapsed: float) -> None:
    for tol in request.tols:
        check_tolerance(tol)
    channels = request.channels
    problems = {
        "tol needs at least one value": not request.tols,
        "cuts must be positions or 'all'": isinstance(request.cuts, str) and request.cuts != "all",
        "channels must be a positive count or 'all'": channels not in (None, "all")
        and not (isinstance(channels, Integral) and channels > 0),
        f"method must be one of {', '.join(get_args(Method))}": request.method not in (None, *get_args(Method)),
        "seconds and memory must be positive": request.memory <= 0 or not (seconds is None or seconds > 0),
        "The thresholds must keep 0 ≤ collapsed < saturated ≤ 1": not 0 <= collapsed < saturated <= 1,
    }
    for problem, holds in problems.items():
        if holds:
            raise AuditError(f"{problem}.")
