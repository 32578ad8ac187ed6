"""Define and check the settings of `zoo audit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from ess.reporting.measurement import Method
from zoo.runs.run import RUN_KEYS
from zoo.settings.options import convert
from zoo.utils.registry import check_options, parameters_of


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    out: Path | None = None
    inputs: PositiveInt | None = None
    untrained: bool | None = None
    text: Path | None = None
    image: Path | None = None
    audio: Path | None = None
    tokens: PositiveInt = 128


@dataclass(frozen=True, kw_only=True)
class PassedOn:
    """PassedOn gives the types of the settings that go to `ess.audit`, which has their defaults."""

    cuts: Literal["all"] | list[int] | int
    channels: Literal["all"] | PositiveInt
    tol: NonNegativeFloat | list[NonNegativeFloat]
    relative: bool
    method: Method
    seconds: PositiveFloat
    memory: PositiveFloat
    saturated: float
    collapsed: float
    seed: int


def sort_settings(settings: Mapping[str, Any]) -> tuple[AuditOptions, dict[str, Any], dict[str, Any]]:
    """Split the settings into the command's own options, those of `ess.audit`, and those for opening a run."""
    own, passed_on = parameters_of(AuditOptions), parameters_of(PassedOn)
    check_options("key", settings, [*own, *passed_on, *RUN_KEYS])
    options, audit_options = (
        {key: convert(key, value, known[key].annotation) for key, value in settings.items() if key in known}
        for known in (own, passed_on)
    )
    return AuditOptions(**options), audit_options, {key: settings[key] for key in RUN_KEYS if key in settings}
