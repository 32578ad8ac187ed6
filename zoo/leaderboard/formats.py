"""Format a board for the terminal, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from zoo.leaderboard.notes import caption, length_caption, notes, own_notes, problems
from zoo.leaderboard.records import Board
from zoo.leaderboard.tables import (
    NO_ESS,
    Entry,
    by_length,
    by_task,
    guessing,
    is_win,
    overview,
    overview_columns,
    row,
    score_name,
)
from zoo.utils.formatting import not_a_formula, plain_console, printable

TERMINAL_COLUMNS = (
    "rank",
    "mixer",
    "test",
    "to target",
    "seconds",
    "lr",
    "parameters",
    "state bytes",
    "short conv",
    "tokens/s",
    "ESS",
    "used",
)


def show(board: Board) -> None:
    console = plain_console()
    console.soft_wrap = False
    console.width = console.width if console.is_terminal else 200
    for task, cells in by_task(board).items():
        console.print(f"\n{task}: {caption(cells)}")
        rows = [{name: entry for name, entry in row(cell).items() if name in TERMINAL_COLUMNS} for cell in cells]
        console.print(_terminal_table(rows, [is_win(cell, cells) for cell in cells]), *problems(cells), sep="\n")
        if rows := by_length(cells):
            console.print(length_caption(cells), _terminal_table(rows, [False] * len(rows)), sep="\n")
    if board.suite.mean:
        means = [{"mixer": Entry(mixer), "mean": scores["mean"][0]} for mixer, scores in overview(board).items()]
        console.print(
            f"\nMean test {score_name(board.cells)} over the tasks, in %.",
            _terminal_table(means, [False] * len(means)),
            sep="\n",
        )
    console.print("", *notes(board, in_full=False), "", sep="\n")


def _terminal_table(rows: list[dict[str, Entry]], wins: list[bool]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in rows[0]:
        table.add_column(name, justify="left" if name in ("mixer", "test") else "right", overflow="fold")
    for entries, is_bold in zip(rows, wins, strict=True):
        table.add_row(*(Text(printable(entry.text)) for entry in entries.values()), style="bold" if is_bold else None)
    return table


def markdown_overview(board: Board) -> str:
    rows = [
        [_escaped(mixer), *(f"**{entry.text}**" if wins else entry.text for entry, wins in scores.values())]
        for mixer, scores in overview(board).items()
    ]
    return _markdown_table(
        ["mixer", *map(_escaped, overview_columns(board))], [*rows, ["*guessing*", *guessing(board)]]
    )


def as_markdown(board: Board) -> str:
    parts = [f"# Leaderboard: {_escaped(board.suite.name or '')}", markdown_overview(board)]
    parts.append("\n".join(f"- {_escaped(note)}" for note in notes(board)))
    for task, cells in by_task(board).items():
        table = markdown_rows([row(cell) for cell in cells])
        parts += [f"## {_escaped(task)}", caption(cells), table, *map(_escaped, problems(cells))]
        if rows := by_length(cells):
            parts += [length_caption(cells), markdown_rows(rows)]
        commands = (f"# {' '.join(cell.mixer.split())}\n{cell.command}" for cell in cells if cell.command)
        parts.append("\n".join(f"    {line}" for command in commands for line in command.splitlines()))
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown_rows(rows: list[dict[str, Entry]]) -> str:
    return _markdown_table(rows[0], [[_escaped(entry.text) for entry in entries.values()] for entries in rows])


def _markdown_table(header: Iterable[str], rows: list[list[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _escaped(text: str) -> str:
    """Escape text for Markdown, also at the start of a line, where it could open a list or a heading."""
    inline = re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+]))", r"\1\\", inline)


def as_csv(board: Board) -> str:
    """Return CSV with a row for each cell, after a byte-order mark, by which spreadsheets know UTF-8."""
    plain = ("task", "mixer", "status", "metric", "mean", "spread", "guessing", "improving", "direction")
    rows, lengths = [], sorted({length for cell in board.cells for length in cell.by_length})
    for cell in board.cells:
        forward, backward = cell.ess.forward or NO_ESS, cell.ess.backward or NO_ESS
        stored = cell.model_dump(exclude_unset=True)
        rows.append(
            {key: stored.get(key) for key in (*plain, "lr", "lr_at_edge", "steps", "params", "params_matched")}
            | {"seeds": len(cell.scores), "state_bytes": cell.state_bytes, "short_conv": cell.short_conv}
            | dict(zip(("best_rank", "worst_rank"), cell.ranks or (None, None), strict=True))
            | {"tokens_per_second": cell.speed.tokens_per_second, "peak_mib": cell.speed.peak_mib}
            | {"ess": forward.entropy, "ess_spread": forward.spread, "ess_backward": backward.entropy}
            | {"total_ess": forward.total, "tss": forward.tss, "utilisation": forward.utilisation}
            | {"message": cell.message, "command": cell.command}
            | {"hardware": "; ".join(cell.hardware), "notes": " ".join(own_notes(board))}
            | {"steps_taken": cell.steps_taken, "target": cell.target, "steps_to_target": cell.steps_to_target}
            | {"seconds_to_target": cell.seconds_for(cell.steps_to_target)}
            | {f"length_{length}": cell.by_length.get(length) for length in lengths}
        )
    stream = io.StringIO()
    csv.writer(stream).writerows([rows[0], *(map(not_a_formula, values.values()) for values in rows)])
    return "\ufeff" + stream.getvalue()
