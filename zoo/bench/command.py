"""Run `zoo bench`, print its results and write its files."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from zoo.bench.figure import draw
from zoo.bench.measure import measure
from zoo.bench.options import plan_from
from zoo.bench.rows import Row, as_csv
from zoo.utils.errors import InputError
from zoo.utils.figures import ENDINGS, save
from zoo.utils.formatting import counted, plain_console, printable, show_table
from zoo.utils.io import write_atomically
from zoo.utils.profiling import hardware
from zoo.utils.system import memory_limit

NAME = "bench"  # of the three files


def bench(settings: Mapping[str, Any]) -> None:
    """Time the mixers, and write `bench.csv` after each measurement and the figure at the end."""
    plan, say = plan_from(settings), plain_console().print
    table, total = plan.out / f"{NAME}.csv", len(plan.options.lengths) * len(plan.options.phases)
    plan.out.mkdir(parents=True, exist_ok=True)
    say(f"Timing {counted(len(plan.contenders), 'mixer')} of width {plan.dim} on {hardware(plan.device.type)}.")
    rows: list[Row] = []
    with memory_limit() if plan.device.type == "cpu" else nullcontext():
        for number, measured in enumerate(measure(plan), start=1):
            rows += measured
            write_atomically(table, as_csv(rows, plan))
            for ending in ENDINGS:  # a figure from an earlier run would not match this table
                table.with_suffix(ending).unlink(missing_ok=True)
            first = measured[0]
            say(f"{number}/{total}  {first.phase} at length {first.length:,}, batch size {first.batch_size:,}")
            show_table([printable(row.mixer), printable(_in_words(row))] for row in measured)
    if all(row.status != "timed" for row in rows):
        raise InputError(f"No mixer could be timed. The reasons are above, and in {table}.")
    pdf, png = save(draw(rows), plan.out / NAME)
    say(f"Wrote {table}, {pdf} and {png}")


def _in_words(row: Row) -> str:
    if row.status != "timed":
        return f"{row.status}: {row.note}"
    return f"{row.ms:10,.3f} ms  {row.us_per_token:10,.2f} µs per token  {row.peak_mib:9,.2f} MiB"
