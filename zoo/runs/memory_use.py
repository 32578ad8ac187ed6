"""The effective state-size of a run's model."""

from typing import Any

from torch import Tensor, nn

import ess
from ess.errors import AuditError
from ess.operators.base import Direction
from ess.reporting.measurement import Metric
from ess.reporting.table import not_measured
from zoo.data.batch import Batch
from zoo.runs.model import Model
from zoo.runs.run import Run

AUDIT_INPUTS, AUDIT_TOKENS = 8, 8192
BRIEF_METRICS: tuple[Metric, ...] = ("entropy", "tolerance", "ceiling", "tss")
BRIEF_SECONDS = 0.7
BRIEF_INPUTS, BRIEF_TOKENS = 4, 4096


class _ByLayer(nn.Module):
    """The model, with its mixers known first as "layer 0", "layer 1" and so on."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        for n, block in enumerate(model.backbone.blocks):
            self.add_module(f"layer {n}", block.get_submodule("mixer"))
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model.features(inputs, mask)


def inputs_to_audit(model: Model, *, least: int) -> int:
    return max(min(AUDIT_INPUTS, AUDIT_TOKENS // model.task.seq_len), least)


def audit_model(model: Model, batch: Batch, **options: Any) -> ess.Report:
    """`ess.audit`, with the layers named by their place, and a note for each mixer that cannot be audited."""
    mixers = [block.get_submodule("mixer") for block in model.backbone.blocks]
    missing = [
        f"layer {n} ({type(mixer).__name__})"
        for n, mixer in enumerate(mixers)
        if not any(hasattr(part, "realize") for part in mixer.modules())
    ]
    note = f"ESS is not available for {', '.join(missing)}: a mixer needs a realize method."
    if len(missing) == len(mixers):
        raise AuditError(note)
    inputs, _, mask = batch.to(next(model.parameters()).device)
    report = ess.audit(_ByLayer(model), inputs, mask=mask, **options)
    if missing:
        report.notes.append(note)
    return report


def total_ess(report: ess.Report, direction: Direction) -> float:
    """Return the entropy-ESS of the whole model: the sum over all channels, branches and layers."""
    return sum(one.total("entropy") for one in report.measurements if one.direction == direction)


def brief_audit(model: Model, run: Run) -> dict[str, Any]:
    """Audit a small sample, and return plain values. It never fails: no run is lost over its audit."""
    count = max(1, min(BRIEF_INPUTS, BRIEF_TOKENS // run.task.seq_len))
    try:
        report = audit_model(model, run.examples(count), seconds=BRIEF_SECONDS)
    except AuditError as error:
        return {"note": str(error)}
    except Exception as error:  # a fault in a user's `realize`, which training never calls
        return {"note": f"The audit failed with {type(error).__name__}: {error}. zoo audit shows where."}
    directions: dict[str, Any] = {
        direction: {metric: report.average(metric, direction=direction) for metric in BRIEF_METRICS}
        | {"total": total_ess(report, direction)}
        for direction in report.directions()
    }
    methods = {one.method for one in report.measurements}
    how = "within windows of " if "windowed" in methods else "estimated on " if "estimated" in methods else ""
    return {
        **directions,
        "note": " ".join([f"per channel, {how}a small sample.", *not_measured(report), *report.notes]),
    }
