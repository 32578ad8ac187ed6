"""Format a report as a table, in plain text and in HTML."""

import html
import math
import textwrap
from collections.abc import Sequence

from ess.reporting.findings import Findings
from ess.reporting.measurement import Measurement
from ess.reporting.statistics import jacobian_interval

TEXT_COLUMNS = ("layer", "kind", "direction", "reading", "model")


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def percent(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0%}" if value >= 0.01 else f"{value:.2%}"


def span(bounds: tuple[float, float]) -> str:
    return "-" if math.isnan(bounds[0]) else f"{number(bounds[0])}–{number(bounds[1])}"


def shares(bounds: tuple[float, float]) -> str:
    return "-" if math.isnan(bounds[0]) else f"{100 * bounds[0]:.0f}–{min(bounds[1], 1):.0%}"


def layer_rows(report: Findings) -> list[dict[str, str]]:
    """Return the cells of the layers' table, without the columns that are empty."""
    rows, tolerance = [], f"σ>{report.tols[0]:g}" + ("σ₁" if report.relative else "")
    for one, row in zip(report.measurements, report.summary(), strict=False):  # the Jacobians' rows come last
        before, about = report.before_training(one), "≈" if one.method == "estimated" else ""
        rows.append(
            {
                "layer": one.name,
                "kind": one.kind,
                "direction": one.direction,
                "ESS": about + number(row["entropy"]),
                "95%": span(row["interval"]),
                "untrained": number(before.average("entropy") if before else math.nan),
                "max": number(row["max"]),
                "total": number(row["total"]),
                tolerance: about + number(row["tolerance"]),
                "causal": number(row["causal"]),
                "ceiling": number(row["ceiling"]),
                "TSS": number(row["tss"]),
                "used": percent(row["utilisation"]),
                "of state": shares(row["share"]),
                "reading": row["reading"],
            }
        )
    return without_empty_columns(rows)


def jacobian_rows(report: Findings) -> list[dict[str, str]]:
    """Return the cells of the Jacobians' table, which is kept apart from the figures per channel."""
    rows = [
        {
            "layer": one.layer,
            "direction": one.direction,
            "Jacobian total": "≈" + number(one.total()),
            "95%": span(jacobian_interval(one)),
            "untrained": number(report.total_before_training(one)),
        }
        for one in report.jacobians
    ]
    return without_empty_columns(rows)


def tables(report: Findings) -> list[list[dict[str, str]]]:
    """Return those of the two tables that have rows."""
    return [rows for rows in (layer_rows(report), jacobian_rows(report)) if rows]


def without_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{name: cell for name, cell in row.items() if any(other[name] != "-" for other in rows)} for row in rows]


def footnotes(report: Findings) -> list[str]:
    layers_by_coverage: dict[str, dict[str, None]] = {}
    for one in report.measurements:
        layers_by_coverage.setdefault(one.coverage(), {})[f"{one.name} {one.direction}"] = None
    for whole in report.jacobians:
        layers_by_coverage.setdefault(whole.coverage(), {})[f"{whole.layer} {whole.direction}"] = None
    if len(layers_by_coverage) == 1:
        coverage = [f"Measured: {next(iter(layers_by_coverage))}."]
    else:
        coverage = [f"Measured: {how} ({', '.join(layers)})." for how, layers in layers_by_coverage.items()]
    if any(one.window for one in report.measurements):
        coverage.append("A window leaves out distant tokens, so its count of σ is a lower bound.")
    legend = []
    if report.measurements:
        has_causal = "causal" in layer_rows(report)[0]
        causal = "Causal is the ESS of what a state stores, even if that is never read. " if has_causal else ""
        legend.append(
            "ESS is entropy-ESS per channel, and total is its sum over the layer's channels. The column σ counts the "
            f"singular values above that size. {causal}"
            "The ceiling is the highest possible ESS, TSS the size of the state, and used the mean of ESS / TSS. "
            "A reading goes by the share of a fixed state, away from the ends: saturated from "
            f"{report.saturated:.0%}, and collapsed up to {report.collapsed:.0%}."
        )
    if report.jacobians:
        legend.append("A Jacobian total is the entropy-ESS of the whole layer, over all its channels together.")
    return [*not_measured(report), *coverage, *legend, *report.notes]


def not_measured(report: Findings) -> list[str]:
    """Return a sentence for each reason why layers were not measured."""
    by_reason: dict[str, list[str]] = {}
    for layer, reason in report.unmeasured.items():
        by_reason.setdefault(reason, []).append(layer)
    return [f"Not measured: {joined(layers)}, since {reason}." for reason, layers in by_reason.items()]


def layer_names(layers: Sequence[Measurement], report: Findings | None = None) -> str:
    """List the layers' names for a sentence.

    With a `report`, a name also gets its direction if the layer's other direction is not among `layers`.
    """
    if report is not None and len(layers) == len(report.measurements) > 1 and not report.jacobians:
        return "every layer"
    others = {one.name for one in report.measurements if one not in layers} if report else set()
    return joined([f"{one.name} {one.direction}" if one.name in others else one.name for one in layers])


def joined(names: Sequence[str]) -> str:
    """Join names with commas, and shorten `layer 1` and `layer 3` to `layers 1, 3`."""
    names = list(dict.fromkeys(names))
    if len(names) > 1 and all(name.startswith("layer ") for name in names):
        return "layers " + ", ".join(name.removeprefix("layer ") for name in names)
    return ", ".join(names)


def comparison(reports: Sequence[Findings]) -> str:
    """Return a table that compares the reports, with a row for each model and direction."""
    rows = [
        {
            "model": report.label,
            "accuracy": f"{report.facts['accuracy']:.1%}" if "accuracy" in report.facts else "-",
            "direction": direction,
            "ESS": number(report.average(direction=direction)),
            "95%": span(report.interval(direction=direction)),
            "untrained": number(report.untrained.average(direction=direction) if report.untrained else math.nan),
            "total": ("≈" if report.jacobians else "") + number(report.total(direction=direction)),
            "ceiling": number(report.average("ceiling", direction=direction)),
            "reading": ", ".join(dict.fromkeys(map(report.reading, report.main_branches(direction)))) or "-",
        }
        for report in reports
        for direction in report.directions()
    ]
    note = "\n≈ marks a total with layers that were measured by their Jacobian. They have no ESS per channel."
    return aligned(without_empty_columns(rows)) + (note if any(report.jacobians for report in reports) else "")


def title(report: Findings) -> str:
    sizes = [(len(one.entropy), one.length) for one in report.measurements]
    sizes += [(len(one.inputs), one.length) for one in report.jacobians]
    inputs, length = map(max, zip(*sizes, strict=True))
    accuracy = f", validation accuracy {report.facts['accuracy']:.1%}" if "accuracy" in report.facts else ""
    return f"{report.label}: {inputs} {'input' if inputs == 1 else 'inputs'} of length {length:,}{accuracy}"


def aligned(rows: Sequence[dict[str, str]]) -> str:
    from rich.console import Console  # imported late, so that using a layer needs only torch
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(name), justify="left" if name in TEXT_COLUMNS else "right") for name in rows[0])
    table, console = Table(*columns, box=None, pad_edge=False), Console(width=10_000, color_system=None)
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return "\n".join("".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False))


def as_text(report: Findings) -> str:
    notes = (textwrap.fill(note, 110, subsequent_indent="  ") for note in footnotes(report))
    return "\n".join([title(report), *map(aligned, tables(report)), *notes])


def as_html(report: Findings) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(
        line("th", list(rows[0])) + "".join(line("td", list(row.values())) for row in rows) for rows in tables(report)
    )
    notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in footnotes(report))
    return f"<table><caption>{html.escape(title(report))}</caption>{body}</table>{notes}"
