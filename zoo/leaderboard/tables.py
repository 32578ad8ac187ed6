"""Format a board for the terminal, Markdown and CSV. The page shows the same rows and notes."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from zoo.leaderboard.cells import examples_at
from zoo.leaderboard.ranking import LATE_SHARE, PARAMETER_MATCH
from zoo.leaderboard.records import Averages, Board, Summary
from zoo.utils.formatting import counted, duration, not_a_formula, plain_console, printable

MARKS = {
    "°": "a seed was still at guessing when it met the cap",
    "†": "the chosen learning rate is at an end of the grid, so a better one may lie beyond",
    "‡": f"more than {PARAMETER_MATCH:.0%} from the median parameter count of the mixers other than identity. "
    "Rows with their own init are compared among themselves",
    "*": "ESS was measured within windows",
}
RISING = {
    "converge": "still rising: a seed met the cap before it levelled off, so the cell is not ranked. "
    "A higher trainer.max_steps extends those runs",
    "fixed": "still rising: validation gained over a point (less above 90%), or 2% of an error, "
    f"after {LATE_SHARE:.0%} of the steps",
}
NO_ESS = Averages(entropy=None, ceiling=None, tss=None, utilisation=None)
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


class Entry(NamedTuple):
    text: str
    order: float | str | None = None  # what a column sorts by


def by_task(board: Board) -> dict[str, list[Summary]]:
    """Return the cells of each task, best first."""

    def order(cell: Summary) -> tuple[bool, float, float]:
        soonest = (cell.steps_to_target or cell.steps) if cell.is_solved else math.inf
        return cell.status != "finished", soonest, -cell.primary.merit(cell.mean)

    tasks = dict.fromkeys(cell.task for cell in board.cells)
    return {task: sorted((cell for cell in board.cells if cell.task == task), key=order) for task in tasks}


def score(cell: Summary) -> Entry:
    if cell.status == "skipped" and (seconds := cell.seconds_for(cell.steps)) is not None:
        return Entry(f"skipped: {duration(seconds)} a run")
    if not cell.scores:
        return Entry(cell.status)
    text = cell.primary.number(cell.mean)
    if cell.spread is not None:
        text += f" ± {cell.primary.number(cell.spread)}"
    if cell.improving:
        text += " ↗"
    if cell.at_guessing:
        text += " °"
    if cell.status != "finished":
        text += f" ({counted(len(cell.scores), 'seed')}; {cell.status})"
    return Entry(text, cell.mean)


def rank(cell: Summary) -> Entry:
    if cell.ranks is None:
        return Entry("–")
    best, worst = cell.ranks
    return Entry(f"{best}" if best == worst else f"{best}–{worst}", (best + worst) / 2)


def is_win(cell: Summary, rivals: list[Summary]) -> bool:
    """Test whether the cell clearly beats every other mixer, and none of them is pending or still converging."""
    is_open = any(rival.status == "pending" or (rival.converges and rival.improving) for rival in rivals)
    return cell.ranks == (1, 1) and not is_open and any(rival.ranks for rival in rivals if rival is not cell)


def row(cell: Summary) -> dict[str, Entry]:
    forward, backward = cell.ess.forward or NO_ESS, cell.ess.backward or NO_ESS
    spread = "" if forward.spread is None else f" ± {forward.spread:.1f}"
    return {
        "rank": rank(cell),
        "mixer": Entry(cell.mixer, cell.mixer.casefold()),
        "test": score(cell),
        **(_to_target(cell) if cell.target is not None else {}),
        **({"seconds": _entry(cell.seconds_for(cell.steps), "{:,.0f}")} if _shows_cost(cell) else {}),
        **({"steps": _entry(cell.steps_taken, "{:,}")} if cell.converges else {}),
        "direction": Entry(cell.direction, cell.direction),
        "lr": _entry(cell.lr, "{:g} †" if cell.lr_at_edge else "{:g}"),
        "parameters": _entry(cell.params, "{:,}" if cell.params_matched else "{:,} ‡"),
        **(_sizes(cell) if cell.short_conv else {}),
        "tokens/s": _entry(cell.speed.tokens_per_second, "{:,}"),
        "peak MiB": _entry(cell.speed.peak_mib, "{:,.0f}"),
        "ESS": _entry(forward.entropy, "{:.1f}" + spread + (" *" if cell.ess.windowed else "")),
        "ESS back": _entry(backward.entropy, "{:.1f}"),
        "TSS": _entry(forward.tss, "{:.1f}"),
        "used": _entry(forward.utilisation, "{:.0%}"),
    }


def _shows_cost(cell: Summary) -> bool:
    return cell.target is None and not cell.converges


def _sizes(cell: Summary) -> dict[str, Entry]:
    return {"state bytes": _entry(cell.state_bytes, "{:,}"), "short conv": Entry(str(cell.short_conv), cell.short_conv)}


def _to_target(cell: Summary) -> dict[str, Entry]:
    steps = _entry(cell.steps_to_target, "{:,}")
    if cell.reached and cell.steps_to_target is None:
        steps = Entry(counted(cell.reached, "seed"))
    return {"to target": steps, "seconds": _entry(cell.seconds_for(cell.steps_to_target), "{:,.1f}")}


def length_caption(cells: list[Summary]) -> str:
    longest = max((length for cell in cells for length in cell.by_length), default=1)
    examples = counted(min(examples_at(longest), max(cell.examples for cell in cells)), "example")
    return f"Test score by length, with no more training. At {longest:,}, a seed has {examples}."


def by_length(cells: list[Summary]) -> list[dict[str, Entry]]:
    """Return a row for each mixer that was tested at other lengths."""
    return [
        {"mixer": Entry(cell.mixer, cell.mixer.casefold())}
        | {
            f"{length:,}": Entry("–") if value is None else Entry(cell.chosen_by.number(value), value)
            for length, value in cell.by_length.items()
        }
        for cell in cells
        if cell.by_length
    ]


def _entry(value: float | None, form: str) -> Entry:
    return Entry("–") if value is None else Entry(form.format(value), value)


def overview(board: Board) -> dict[str, dict[str, tuple[Entry, bool]]]:
    """Return the score of each mixer on each task, and whether it is a win."""
    tasks = by_task(board)
    by_mixer: dict[str, dict[str, tuple[Entry, bool]]] = {}
    for cell in board.cells:
        entry = score(cell)
        if cell.steps_to_target is not None:
            entry = entry._replace(text=f"{entry.text} ({cell.steps_to_target:,})")
        by_mixer.setdefault(cell.mixer, {})[cell.task] = entry, is_win(cell, tasks[cell.task])
    for mixer, scores in by_mixer.items() if board.suite.mean else ():
        cells = [cell for cell in board.cells if cell.mixer == mixer]
        scores["mean"] = _mean_share([cell.mean if cell.status == "finished" else None for cell in cells], cells), False
    return by_mixer


def overview_columns(board: Board) -> list[str]:
    return [*by_task(board), *["mean"] * board.suite.mean]


def guessing(board: Board) -> list[str]:
    """Return what guessing scores in each column of the overview."""
    firsts = [cells[0] for cells in by_task(board).values()]
    scores = ["–" if cell.guessing is None else cell.primary.number(cell.guessing) for cell in firsts]
    return scores + [_mean_share([cell.guessing for cell in firsts], firsts).text] * board.suite.mean


def _mean_share(scores: list[float | None], cells: list[Summary]) -> Entry:
    """Average accuracies, if every task has one."""
    known = [score for score, cell in zip(scores, cells, strict=True) if score is not None and cell.primary.is_share]
    return _entry(100 * sum(known) / len(known) if len(known) == len(cells) else None, "{:.1f}")


def score_name(cells: Iterable[Summary]) -> str:
    """Say "accuracy", or "score" where a task is ranked by another share, such as F1."""
    return "score" if any(cell.primary.is_share and cell.metric != "accuracy" for cell in cells) else "accuracy"


def _span(numbers: list[int]) -> str:
    """Write one number, or the range of several: by default, a pretrained row has a budget of its own."""
    least, most = min(numbers), max(numbers)
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def caption(cells: list[Summary]) -> str:
    first = cells[0]
    text = f"{_span([cell.steps for cell in cells])} steps of {_span([cell.batch_size for cell in cells])} examples."
    if first.converges:
        text = f"At most {text}"
    if first.target is not None:
        text += f" The target is {first.chosen_by.show(first.target)} on validation."
    if first.scores:
        unit = " in %" if first.primary.is_share else ""
        text += f" Test {first.metric}{unit}, on {first.examples:,} examples."
    if first.guessing is not None:
        text += f" Guessing scores {first.primary.show(first.guessing)}."
    if first.converges and first.validation_examples:
        text += f" Rates, stops and weights are chosen on {first.validation_examples:,} validation examples."
    if first.chosen_by is not first.primary:
        text += f" Validation goes by {first.chosen_by.name}."
    return text


def problems(cells: list[Summary]) -> list[str]:
    return [
        f"{cell.mixer}, {problem}: {message}"
        for cell in cells
        for problem, message in (
            (cell.status, cell.message),
            ("no ESS", cell.audit_note),
            ("no score by length", cell.length_note),
            ("no speed", cell.speed.message),
        )
        if message
    ]


def own_notes(board: Board) -> list[str]:
    """Return the suite's own notes, and the one that `note=` gave."""
    return [note for note in (*board.suite.notes, board.suite.note) if note]


def notes(board: Board) -> list[str]:
    """Return the notes that say how to read the tables."""
    suite, cells = board.suite, board.cells
    lrs, seeds = (", ".join(f"{n:g}" for n in numbers) for numbers in (suite.lrs, suite.seeds))
    widened = ", or beyond if the best is at an end" if suite.budget == "converge" and len(suite.lrs) > 2 else ""
    tuning = f"Its learning rate is the best on validation of {lrs}{widened}, tried on a separate seed."
    is_tuned = len(suite.lrs) > 1 and not all(cell.pretrained_lrs for cell in cells)
    has_one_budget = all(len({cell.steps for cell in own}) == 1 for own in by_task(board).values())
    fixed = "the same number of steps" if has_one_budget else "the steps that zoo train would give it"
    marks = {"↗": RISING[suite.budget]} | MARKS
    shown = " ".join(entry.text for cell in cells for name, entry in row(cell).items() if name != "mixer")
    trained = "; ".join(sorted({name for cell in cells for name in cell.hardware}))
    timed = "; ".join(sorted({cell.speed.hardware for cell in cells if cell.speed.hardware}))
    lines = [
        f"A cell is the mean ± standard deviation over seeds {seeds}. " + (tuning if is_tuned else ""),
        _pretrained_note(cells),
        "A run stops when it has levelled off, or solved its task. Cells that solved it share a rank."
        if suite.budget == "converge"
        else f"Every run takes {fixed}.",
        "In parentheses are the mean steps to the target, if every seed got there. Seconds are those of these steps."
        if any(cell.target for cell in cells)
        else "",
        "Seconds are those of a run's training steps." if any(map(_shows_cost, cells)) else "",
        "The suite skips some cells for their cost. skip=null trains them."
        if any(cell.status == "skipped" for cell in cells)
        else "",
        "A rank is the range that the noise allows, by Welch's test at 95% with the test set's own noise. "
        "Bold is clearly better than all others."
        if len(suite.seeds) > 1
        else "One seed shows no noise, so nothing is ranked.",
        "ESS is the effective state-size per channel, from past to future; back is the other way. "
        "TSS is what the layer could hold, and used is their ratio, averaged over positions.",
        "State bytes are what the model keeps after one example, in float32. Short conv is the taps of the "
        "convolution in each block, and of the mixer's own."
        if any(cell.short_conv for cell in cells)
        else "",
        *(f"{mark} {meaning}." for mark, meaning in marks.items() if mark in shown),
        trained and f"Trained on {trained}, for {duration(sum(cell.seconds for cell in cells))} in all.",
        timed and f"Speed and peak memory are of a training step, with the mixers taking turns on {timed}.",
        *own_notes(board),
    ]
    return [line.strip() for line in lines if line]


def _pretrained_note(cells: list[Summary]) -> str:
    if not (pretrained := [cell for cell in cells if cell.pretrained_lrs]):
        return ""
    is_tuned = any(len(cell.pretrained_lrs or ()) > 1 for cell in pretrained)
    rate = "the best on validation of pretrained_lrs" if is_tuned else "not tuned"
    names = ", ".join(dict.fromkeys(cell.mixer for cell in pretrained))
    return f"Pretrained: {names}. Their learning rate is {rate}, and tokens/s counts each one's own tokens."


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
    console.print("", *notes(board), "", sep="\n")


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
