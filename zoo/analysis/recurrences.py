"""Find the recurrences of a trained model, and measure how much of their state they use."""

from ess.reporting.measurement import Measurement
from zoo.runs.memory_use import audit_model, inputs_to_audit
from zoo.runs.run import Run
from zoo.utils.errors import InputError


def audit_recurrences(run: Run, tool: str, examples: int | None = None) -> list[Measurement]:
    """Audit the run on its first validation `examples`, and keep the recurrences: only they have causal ESS."""
    split = run.held_out("validation", examples)
    report = audit_model(run.model, next(split.batches(inputs_to_audit(run.model, least=1))))
    recurrences = [one for one in report.measurements if one.causal is not None]
    if not recurrences:
        raise InputError(
            f"{tool} needs a recurrence, such as gla or mamba. {run.config.mixer_name} is not computed by one."
        )
    return recurrences
