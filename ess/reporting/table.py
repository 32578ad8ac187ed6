"""A report as a table, in plain text and in HTML."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ess.reporting.report import Report

TEXT_COLUMNS = ("layer", "direction", "reading", "model")


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def percent(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0%}" if value >= 0.01 else f"{value:.2%}"


def span(bounds: tuple[float, float]) -> str:
    return "-" if math.isnan(bounds[0]) else f"{number(bounds[0])}–{number(bounds[1])}"


def layer_rows(report: "Report") -> list[dict[str, str]]:
    """The cells of the table, without the columns that nothing fills."""
    rows, tolerance = [], f"σ>{report.tols[0]:g}" + ("σ₁" if report.relative else "")
    for one, row in zip(report.measurements, report.summary(), strict=True):
        before, about = report.before_training(one), "≈" if one.method == "estimated" else ""
        rows.append(
            {
                "layer": one.name,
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
                "reading": row["reading"],
            }
        )
    return without_empty_columns(rows)


def without_empty_columns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    return [{name: cell for name, cell in row.items() if any(other[name] != "-" for other in rows)} for row in rows]


def footnotes(report: "Report") -> list[str]:
    layers_by_coverage: dict[str, dict[str, None]] = {}
    for one in report.measurements:
        layers_by_coverage.setdefault(one.coverage(), {})[f"{one.name} {one.direction}"] = None
    if len(layers_by_coverage) == 1:
        coverage = [f"Measured: {next(iter(layers_by_coverage))}."]
    else:
        coverage = [f"Measured: {how} ({', '.join(layers)})." for how, layers in layers_by_coverage.items()]
    if any(one.window for one in report.measurements):
        coverage.append("A window leaves out distant tokens, so its count of σ is a lower bound.")
    return [
        *coverage,
        f"ESS is entropy-ESS per channel, and used is the mean over cuts of ESS / TSS. Saturated: ESS is at least "
        f"{report.saturated:.0%} of the ceiling. Collapsed: at most {report.collapsed:.0%}.",
        *report.notes,
    ]


def in_words(report: "Report") -> str:
    """What the readings mean, for a person who has not met ESS."""
    meanings = {
        "saturated": "ESS is pinned near the ceiling, so a larger state may help if accuracy falls short.",
        "collapsed": "ESS is far below the ceiling, so a larger state is unlikely to help: the layer forgets "
        "quickly, or the task needs little from it.",
        "no state": "Nothing crosses a cut.",
    }
    sentences = []
    for reading, meaning in meanings.items():
        layers = [one for one in report.measurements if report.reading(one) == reading]
        names = ", ".join(f"{one.name} backward" if one.direction == "backward" else one.name for one in layers)
        names = "every layer" if len(layers) == len(report.measurements) > 1 else names
        if layers:
            sentences.append(f"{reading.capitalize()}: {names}. {meaning}")
    if not sentences:
        sentences.append("No layer is saturated or collapsed: each uses part of its state, with room to spare.")
    if windowed := dict.fromkeys(one.name for one in report.measurements if one.window):
        sentences.append(
            f"For {', '.join(windowed)}, ESS, the ceiling and this reading hold only for a window around each cut. "
            "Raise seconds or memory to widen it."
        )
    return " ".join(sentences)


def comparison(reports: Sequence["Report"]) -> str:
    """A row for each model and direction."""
    rows = [
        {
            "model": report.name,
            "accuracy": f"{report.facts['accuracy']:.1%}" if "accuracy" in report.facts else "-",
            "direction": direction,
            "ESS": number(report.average(direction=direction)),
            "95%": span(report.interval(direction=direction)),
            "untrained": number(report.untrained.average(direction=direction) if report.untrained else math.nan),
            "total": number(report.total(direction=direction)),
            "ceiling": number(report.average("ceiling", direction=direction)),
            "reading": ", ".join(dict.fromkeys(map(report.reading, report.main_branches(direction)))),
        }
        for report in reports
        for direction in report.directions()
    ]
    return aligned(without_empty_columns(rows))


def title(report: "Report") -> str:
    inputs, length = (
        max(values) for values in zip(*((len(m.entropy), m.length) for m in report.measurements), strict=True)
    )
    accuracy = f", validation accuracy {report.facts['accuracy']:.1%}" if "accuracy" in report.facts else ""
    return f"{report.name}: {inputs} {'input' if inputs == 1 else 'inputs'} of length {length:,}{accuracy}"


def aligned(rows: Sequence[dict[str, str]]) -> str:
    from rich.console import Console  # a layer needs only torch and einops
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(name), justify="left" if name in TEXT_COLUMNS else "right") for name in rows[0])
    table, console = Table(*columns, box=None, pad_edge=False), Console(width=10_000, color_system=None)
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return "\n".join("".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False))


def as_text(report: "Report") -> str:
    notes = (textwrap.fill(note, 110, subsequent_indent="  ") for note in footnotes(report))
    return "\n".join([title(report), aligned(layer_rows(report)), *notes])


def as_html(report: "Report") -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = layer_rows(report)
    body = line("th", list(rows[0])) + "".join(line("td", list(row.values())) for row in rows)
    notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in footnotes(report))
    return f"<table><caption>{html.escape(title(report))}</caption>{body}</table>{notes}"
