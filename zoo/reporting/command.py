"""Run `zoo report`, which writes a figure and tables from finished runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from zoo.reporting.figure import draw
from zoo.reporting.grouping import points_of, short_name, varying
from zoo.reporting.results import SOURCES, is_setting, results
from zoo.reporting.table import as_latex, rows_of
from zoo.scoring.metrics import primary_metric
from zoo.settings.options import convert
from zoo.utils.errors import InputError, unknown
from zoo.utils.figures import save
from zoo.utils.formatting import counted, not_a_formula, plain_console, show_table
from zoo.utils.io import read_bytes, user_path, write_atomically
from zoo.utils.registry import check_options

EXAMPLE = "zoo report leaderboards/smoke out=figure"


def report(folders: Sequence[str], settings: Mapping[str, Any]) -> None:
    check_options("key", settings, ["x", "y", "out"])
    if not folders or "out" not in settings:
        raise InputError(f"Name the folders of runs to read, and an out= folder to write, as in: {EXAMPLE}")
    table, out = results(*folders), user_path(convert("out", settings["out"], str))
    _check_replaces_only_a_report(out)
    x, y = settings.get("x") or _default_x(table), convert("y", settings.get("y"), str | None)
    xs = [_column(table, "x", name) for name in convert("x", x if isinstance(x, list) else [x], list[str])]
    if y is not None:
        y = _column(table, "y", y)
        if not pd.api.types.is_numeric_dtype(table[y]):
            raise InputError(f"y must be a number, such as accuracy, and {y} is not. Put it on the other axis: x={y}")
    points = points_of(table, xs)
    ys = {point.panel: y or primary_metric(point.runs.iloc[0].dropna()).name for point in points}
    rows, figure = rows_of(points, xs, ys), draw(points, xs, ys)

    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / "runs.csv", table.convert_dtypes().astype(object).map(not_a_formula).to_csv(index=False))
    write_atomically(out / "table.tex", as_latex(rows))
    save(figure, out / "figure")
    show_table(rows, indent=0)
    say = plain_console().print
    for column in [*xs, *filter(None, [y])]:
        if (lacking := int(table[column].isna().sum())) and not is_setting(column):
            say(f"The figure leaves out {counted(lacking, 'run')} without {column}.")
    if (table["short_conv"][table["mixer"] != "identity"].dropna() == "none").nunique() > 1:
        say("Only some mixers have a short convolution, which can decide a task. model.short_conv=3 gives all one.")
    if "total_ess" in (*xs, y) and table["ess"][table["total_ess"].notna()].isna().nunique() > 1:
        say("Mixers without realize have their total_ess from the Jacobian, which includes their projections.")
    say(f"\nWrote figure.pdf, figure.png, table.tex and runs.csv to {out}. A band shows the range over seeds.")


def _check_replaces_only_a_report(out: Path) -> None:
    runs = out / "runs.csv"
    if not (runs.is_file() and read_bytes(runs).startswith(b"name,mixer,task,seed,")):
        for name in ("figure.pdf", "figure.png", "table.tex", "runs.csv"):
            if (out / name).exists():
                raise InputError(
                    f"{out / name} is not from zoo report, and would be overwritten. Choose another out=DIR."
                )


def _default_x(table: pd.DataFrame) -> str:
    """Choose the x axis: the state's size, or the one swept setting if no mixer's state varies."""
    lines = [runs for _, runs in table.groupby(["task", "mixer"])]
    swept = {key for runs in lines for key in varying(runs) if key not in SOURCES}
    if len(swept) == 1 and all(runs["state_bytes"].nunique() <= 1 for runs in lines):
        return swept.pop()
    return "state_bytes" if table["state_bytes"].notna().any() else "mixer"


def _column(table: pd.DataFrame, axis: str, name: str) -> str:
    """Return the column of that name, or the one setting that ends with it, such as `trainer.lr` for `lr`."""
    settings = [column for column in table if is_setting(column) and short_name(column) == name]
    column = settings[0] if name not in table and len(settings) == 1 else name
    if column not in table:
        raise unknown(axis, column, table.columns)
    if table[column].isna().all():
        raise InputError(f"None of these runs has {column}. Choose another {axis}=.")
    return column
