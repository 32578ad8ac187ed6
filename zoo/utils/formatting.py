"""Format counts and times, and print users' text without reading it as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.progress import Progress, ProgressColumn
from rich.table import Table
from rich.text import Text

CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
PIPE_WIDTH = 10_000  # a file or a pipe gets each row on one line


def printable(text: str) -> str:
    """Escape the control characters, which a terminal would obey. Line ends stay."""
    return CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


class _PlainConsole(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(printable(item) if isinstance(item, str) else item for item in objects), **options)


def plain_console(*, quiet: bool = False) -> Console:
    """Return a console that never reads users' names and paths as markup, and never breaks them across lines."""
    return _PlainConsole(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def transient_progress(*columns: ProgressColumn, quiet: bool = False) -> Progress:
    """Return a progress display that shows only on a terminal, and leaves nothing behind."""
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal)


def show_table(rows: Iterable[Sequence[str]], indent: int = 2) -> None:
    """Print rows in columns, which wrap only on a terminal."""
    console, table = plain_console(), Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for column in table.columns:
        column.overflow = "fold"
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    with console.capture() as printed:
        console.print(Padding.indent(table, indent), soft_wrap=False)
    console.print(*(line.rstrip() for line in printed.get().splitlines()), sep="\n")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some_of(names: Sequence[str], most: int = 6) -> str:
    """Join names for a message. Of more than `most`, only the first few and the last are shown."""
    shown = [name if len(name) <= 40 else f"{name[:40]}…" for name in (*names[:most], *names[-1:])]
    if len(names) <= most:
        return ", ".join(shown[:-1])
    return f"{', '.join(shown[: most // 2])}, …, {shown[-1]} ({len(names):,})"


def not_a_formula(value: Any) -> Any:
    """Return a cell that a spreadsheet does not compute. A number with a sign is harmless."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+][\d.]*", value) else value


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"
