"""Print, save and load an audit's report."""

import json
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ess.errors import AuditError
from ess.reporting.findings import Findings, Picture
from ess.reporting.measurement import JacobianMeasurement, Measurement, from_format_1
from ess.reporting.table import as_html, as_text

FORMAT = 3
TOTALS = ("layer", "branch", "direction", "method", "total")


class Report(Findings):
    """A Report is what `audit` returns and `Report.load` opens. It prints as a table, and shows as one in a notebook.

    The model's figures take one `direction`, and the first branch of each layer. A `metric` is "entropy",
    "tolerance" (at `tol`, by default the audit's first), "causal", "tss", "ceiling" or "utilisation".
    A layer that was measured by its Jacobian counts only in `total`, since it has no figure per channel.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, which `Report.load` reads."""
        _write(path, to_json([self]))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a self-contained HTML page, like the one that `zoo audit` writes."""
        from ess.reporting.page import render  # imported late, because it loads matplotlib

        _write(path, render([self]))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, name: str | None = None) -> "Report":
        """Read a report from its JSON file. `name` picks one report from an audit of several models."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["format"] > FORMAT:
                raise AuditError(f"{path} has format {stored['format']}. Upgrade mixer-zoo to read it.")
            chosen = [
                report for report in stored["reports"] if name in (None, report["name"], report["facts"].get("label"))
            ]
            if len(chosen) != 1:
                names = [report["name"] for report in stored["reports"]]
                raise AuditError(f"{path} holds the reports {names}. Pick one with name=.")
            return cls._from_json(_migrated(chosen[0], stored["format"]))
        except AuditError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise AuditError(f"{path} is not an ESS report, or is damaged.") from error

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    def _to_json(self) -> dict[str, Any]:
        nested: dict[str, Any] = {
            "measurements": [one.to_json() for one in self.measurements],
            "jacobians": [one.to_json() for one in self.jacobians],
            "totals": [{key: row[key] for key in TOTALS} for row in self.summary()],  # for other programs to read
            "picture": self.picture and self.picture._asdict(),
            "untrained": self.untrained and self.untrained._to_json(),
            "first_input": self.first_input and self.first_input._to_json(),
        }
        return {f.name: getattr(self, f.name) for f in fields(self)} | nested

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> "Report":
        nested: dict[str, Any] = {
            "measurements": [Measurement.from_json(one) for one in stored["measurements"]],
            "jacobians": [JacobianMeasurement.from_json(one) for one in stored["jacobians"]],
            "picture": stored["picture"] and Picture(**stored["picture"]),
            "untrained": stored["untrained"] and cls._from_json(stored["untrained"]),
            "first_input": stored["first_input"] and cls._from_json(stored["first_input"]),
        }
        return cls(**{f.name: stored[f.name] for f in fields(cls)} | nested)


def to_json(reports: Sequence[Report]) -> str:
    stored = {"format": FORMAT, "reports": [report._to_json() for report in reports]}
    return json.dumps(stored, allow_nan=False, separators=(",", ":"))


def _migrated(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored report in today's format."""
    if version == FORMAT:
        return stored
    if version == 1:
        measurements = [from_format_1(one) for one in stored["measurements"]]
        stored = stored | {"measurements": measurements, "first_input": None, "unmeasured": {}}
    nested = {key: stored[key] and _migrated(stored[key], version) for key in ("untrained", "first_input")}
    return stored | nested | {"jacobians": []}


def _write(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path)
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        if partial.is_file():
            partial.unlink()
