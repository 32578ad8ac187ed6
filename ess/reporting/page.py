"""Show reports side by side on one self-contained HTML page."""

import base64
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jinja2
import torch

from ess.reporting import plots, table
from ess.reporting.advice import advise
from ess.reporting.findings import Findings

TOKEN_INCHES = 0.11


def render(reports: Sequence[Findings]) -> str:
    loader = jinja2.PackageLoader("ess.reporting", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "number": table.number,
        "percent": table.percent,
        "span": table.span,
        "shares": table.shares,
        "image": data_uri,
    }
    per_channel, totals = _curves(reports)
    return environment.get_template("page.html").render(
        models=[_model(report, is_alone=len(reports) == 1) for report in reports],
        first=reports[0],
        topics=advise(reports),
        per_channel_plot=_overlay(per_channel) if len(reports) > 1 else None,
        totals_plot=_overlay(totals),
    )


def _curves(reports: Sequence[Findings]) -> tuple[list[plots.Curve], list[plots.Curve]]:
    """Return the curves of ESS per channel, and those of the Jacobians' totals, which must not share axes."""
    per_channel, totals = [], []
    for n, report in enumerate(reports):
        for one in report.measurements:
            cuts, values = torch.tensor(one.cuts), one.per_cut("entropy")
            per_channel.append(plots.Curve(n, report.label, one.name, one.direction, cuts, values))
        for whole in report.jacobians:
            totals.append(plots.Curve(n, report.label, whole.layer, whole.direction, *whole.by_position()))
    return per_channel, totals


def _overlay(curves: list[plots.Curve]) -> bytes | None:
    if not curves:
        return None
    rows, columns = plots.panel_grid(curves)
    legend_inches = 0.2 * len({curve.model for curve in curves}) + 0.3
    return plots.svg(plots.overlaid, curves, (3.4 * columns + 2.6, max(2.7 * rows, legend_inches)))


def _model(report: Findings, *, is_alone: bool) -> dict[str, Any]:
    token_plot, first_input = None, report.first_input or report
    has_operators = bool(report.measurements)
    if (
        report.tokens
        and has_operators
        and all(one.input_cuts is None and not one.window for one in first_input.measurements)
    ):
        shown = replace(first_input, tokens=report.tokens)
        token_plot = plots.svg(plots.by_token, shown, (1.5 + TOKEN_INCHES * len(report.tokens), 4.6))
    return {
        "report": report,
        "title": table.title(report),
        "not_measured": table.not_measured(report),
        "bars": _bars(report),
        "jacobians": table.jacobian_rows(report),
        "tables": table.tables(report),
        "notes": table.footnotes(report),
        "position": has_operators and is_alone and plots.svg(plots.by_position, report),
        "channels": has_operators and plots.svg(plots.by_channel, report),
        "spectra": has_operators and plots.svg(plots.spectra, report),
        "operator": report.picture and plots.svg(plots.operator, report),
        "tokens": token_plot,
        "tokens_coverage": has_operators and first_input.measurements[0].coverage(),
    }


def _bars(report: Findings) -> list[dict[str, Any]]:
    """Return the rows of the summary, each with the lengths of its bar and marks in percent of a shared scale."""
    rows = report.summary()[: len(report.measurements)]
    for row, one in zip(rows, report.measurements, strict=True):
        before = report.before_training(one)
        row |= {"name": one.name, "method": one.method, "state_size": one.state_size}
        row["lengths"] = {
            "bar": row["entropy"],
            "low": row["interval"][0],
            "high": row["interval"][1],
            "state": min(one.state_size, one.max("ceiling")) if one.state_size else math.nan,
            "untrained": before.average("entropy") if before else math.nan,
        }
    for row in rows:
        row["lengths"] = {name: length for name, length in row["lengths"].items() if not math.isnan(length)}
    scale = max((length for row in rows for length in row["lengths"].values()), default=0) or 1
    return [row | {"lengths": {name: round(100 * x / scale, 1) for name, x in row["lengths"].items()}} for row in rows]


def data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
