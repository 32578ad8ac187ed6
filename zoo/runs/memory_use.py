"""Measure the effective state-size (ESS) of a run's model."""

from typing import Any

from torch import Tensor, nn

import ess
from ess.auditing.capture import realizing_layers
from ess.errors import AuditError
from ess.operators.base import Direction
from ess.reporting.measurement import Metric
from ess.reporting.table import joined, not_measured
from zoo.data.batch import Batch
from zoo.runs.model import Model
from zoo.runs.run import Run

AUDIT_INPUTS, AUDIT_TOKENS = 8, 8192
BRIEF_METRICS: tuple[Metric, ...] = ("entropy", "tolerance", "ceiling", "tss")
BRIEF_SECONDS, BRIEF_JACOBIAN_SECONDS = 0.7, 4.0
BRIEF_INPUTS, BRIEF_TOKENS = 4, 4096


class RunModel(nn.Module):
    """A RunModel wraps a model so that an audit names its mixers "layer 0", "layer 1" and so on."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        for number, mixer in model.backbone.mixers().items():
            self.add_module(f"layer {number}", mixer)
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model.features(inputs, mask)


def inputs_to_audit(model: Model, *, least: int) -> int:
    return max(min(AUDIT_INPUTS, AUDIT_TOKENS // model.task.seq_len), least)


def audit_model(model: Model, batch: Batch, **options: Any) -> ess.Report:
    """Run `ess.audit`, with the layers named by their place."""
    inputs, _, mask = batch.to(next(model.parameters()).device)
    if model.pretrained:
        return ess.audit(model.backbone.model, model.backbone.arguments(inputs, mask), **options)
    return ess.audit(RunModel(model), inputs, mask=mask, **options)


def total_ess(report: ess.Report, direction: Direction) -> float:
    """Return the entropy-ESS of the whole model: the sum over all channels, branches and layers."""
    return sum(row["total"] for row in report.summary() if row["direction"] == direction)


def brief_audit(model: Model, run: Run) -> dict[str, Any]:
    """Audit a small sample, and return plain values. An error becomes a note, so that no run is lost to its audit."""
    count = max(1, min(BRIEF_INPUTS, BRIEF_TOKENS // run.task.seq_len))
    has_operators = all(map(realizing_layers, model.backbone.mixers().values()))
    try:
        seconds = BRIEF_SECONDS if has_operators else BRIEF_JACOBIAN_SECONDS
        report = audit_model(model, run.examples(count), seconds=seconds)
    except AuditError as error:
        return {"note": str(error)}
    except Exception as error:  # a fault in a user's `realize`, which training never calls
        return {"note": f"The audit failed with {type(error).__name__}: {error}. zoo audit shows where."}
    directions: dict[str, Any] = {}
    for way in report.directions():
        directions[way] = {m: report.average(m, direction=way) for m in BRIEF_METRICS if report.measurements}
        if not report.unmeasured:  # otherwise the sum over some layers would pass for the total
            directions[way]["total"] = total_ess(report, way)
    return {**directions, "note": " ".join([_how_measured(report), *not_measured(report), *report.notes])}


def _how_measured(report: ess.Report) -> str:
    if not report.measurements:
        return "over all channels and layers, by the Jacobian of a small sample."
    methods = {one.method for one in report.measurements}
    how = "within windows of " if "windowed" in methods else "estimated on " if "estimated" in methods else ""
    left_out = joined([one.layer for one in report.jacobians])
    return f"per channel, {how}a small sample." + (f" Only the total includes {left_out}." if left_out else "")
