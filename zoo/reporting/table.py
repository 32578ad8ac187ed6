"""Format a report's table, with a row for each point, for a terminal and for LaTeX."""

from collections.abc import Mapping, Sequence

import pandas as pd

from zoo.reporting.columns import is_share, scale, title
from zoo.reporting.grouping import Point, short_name, shown
from zoo.reporting.results import is_setting

SIZES = ("params", "state_bytes", "short_conv")
TEXT_COLUMNS = ("task", "mixer", "settings")
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "–": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "}
)


def rows_of(points: Sequence[Point], xs: Sequence[str], ys: Mapping[str, str]) -> list[list[str]]:
    """Return the header, and a row for each point. A column with nothing to say is left out."""
    measured = [key for key in dict.fromkeys([*SIZES, *xs, *ys.values()]) if not is_setting(key) and key != "mixer"]
    rows = [
        {
            "task": point.panel if len(ys) > 1 else "",
            "mixer": point.line,
            "settings": ", ".join(f"{short_name(key)}={shown(value)}" for key, value in point.settings.items()),
            **{title(key): _over_seeds(point.runs[key].dropna(), key) for key in measured},
            "seeds": str(len(point.runs)),
        }
        for point in points
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] or "–" for name in header] for row in rows)]


def _over_seeds(values: pd.Series, column: str) -> str:
    """Write the mean, with the standard deviation where the seeds differ."""
    if values.empty or isinstance(values.iloc[0], str):
        return " ".join(values.unique())
    values = values.astype(float) * scale(column)
    mean = values.mean()
    is_whole = column in SIZES or abs(mean) >= 100
    form = ".1f" if is_share(column) else ",.0f" if is_whole else ".1f" if abs(mean) >= 10 else ".3f"
    has_spread = values.nunique() > 1 or (len(values) > 1 and is_share(column))
    return f"{mean:{form}}" + (f" ± {values.std():{form}}" if has_spread else "")


def as_latex(rows: list[list[str]]) -> str:
    """Write a `tabular`, with a rule between tasks."""
    header, *body = (" & ".join(cell.translate(LATEX) for cell in row) + r" \\" for row in rows)
    lines = [r"% Needs \usepackage{booktabs}. A cell is the mean over seeds, and their standard deviation."]
    lines += [rf"\begin{{tabular}}{{{''.join('l' if name in TEXT_COLUMNS else 'r' for name in rows[0])}}}"]
    lines += [r"\toprule", header]
    for line, row, before in zip(body, rows[1:], rows, strict=False):
        if before is rows[0] or (rows[0][0] == "task" and row[0] != before[0]):
            lines.append(r"\midrule")
        lines.append(line)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
