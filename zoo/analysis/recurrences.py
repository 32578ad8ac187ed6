"""The recurrences of a trained model, and how much of their state they use."""

from torch import Tensor

from ess.reporting.measurement import Measurement
from zoo.runs.memory_use import audit_model, inputs_to_audit
from zoo.runs.model import Model
from zoo.settings.schema import RunConfig
from zoo.utils.errors import InputError


def audit_recurrences(config: RunConfig, model: Model, inputs: Tensor, tool: str) -> list[Measurement]:
    """`inputs` may be a whole split. Only a recurrence has causal ESS."""
    count = inputs_to_audit(model, least=1)
    report = audit_model(model, inputs[:count].to(next(model.parameters()).device))
    found = [one for one in report.measurements if one.causal is not None]
    if not found:
        raise InputError(
            f"{tool} needs a recurrence, such as gla or mamba. {config.mixer_name} is not computed by one."
        )
    return found


def peak_ess(layers: list[Measurement]) -> float:
    """Of the busiest head or channel, at its highest cut: one size must serve them all."""
    return max(float(one.entropy.mean(0).max()) for one in layers)
