"""Reports side by side on one self-contained HTML page."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import jinja2

from ess.reporting import plots, table
from ess.reporting.report import Report

TOKEN_INCHES = 0.11


def render(reports: Sequence[Report]) -> str:
    loader = jinja2.PackageLoader("ess.reporting", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": table.number, "percent": table.percent, "span": table.span, "image": data_uri}
    models = [_model(report) for report in reports]
    return environment.get_template("page.html").render(models=models, first=reports[0])


def _model(report: Report) -> dict[str, Any]:
    token_plot = None
    if report.tokens:
        token_plot = plots.svg(plots.by_token, report, (1.5 + TOKEN_INCHES * len(report.tokens), 4.6))
    rows = report.summary()
    for row, one in zip(rows, report.measurements, strict=True):
        before = report.before_training(one)
        row |= {"name": one.name, "share": _share(row["entropy"], row), "method": one.method}
        row["untrained"] = before and _share(before.average("entropy"), row)
    return {
        "report": report,
        "title": table.title(report),
        "reading": table.in_words(report),
        "bars": rows,
        "rows": table.layer_rows(report),
        "notes": table.footnotes(report),
        "position": plots.svg(plots.by_position, report),
        "channels": plots.svg(plots.by_channel, report),
        "spectra": plots.svg(plots.spectra, report),
        "operator": report.picture and plots.svg(plots.operator, report),
        "tokens": token_plot,
    }


def _share(value: float, row: dict[str, Any]) -> float:
    """In percent of the ceiling."""
    return 0.0 if not row["ceiling"] or math.isnan(value) else round(min(100 * value / row["ceiling"], 100), 1)


def data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
