"""Turn a board into the rows of its tables, which every output format shows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from zoo.leaderboard.records import Averages, Board, Summary
from zoo.utils.formatting import counted, duration

NO_ESS = Averages(entropy=None, ceiling=None, tss=None, utilisation=None)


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
    """Test whether the cell clearly beats every other mixer, and none of them is pending."""
    is_open = any(rival.status == "pending" for rival in rivals)
    return cell.ranks == (1, 1) and not is_open and any(rival.ranks for rival in rivals if rival is not cell)


def row(cell: Summary) -> dict[str, Entry]:
    forward, backward = cell.ess.forward or NO_ESS, cell.ess.backward or NO_ESS
    spread = "" if forward.spread is None else f" ± {forward.spread:.1f}"
    return {
        "rank": rank(cell),
        "mixer": Entry(cell.mixer, cell.mixer.casefold()),
        "test": score(cell),
        **(_to_target(cell) if cell.target is not None else {}),
        **({"seconds": _entry(cell.seconds_for(cell.steps), "{:,.0f}")} if shows_cost(cell) else {}),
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


def shows_cost(cell: Summary) -> bool:
    return cell.target is None and not cell.converges


def _sizes(cell: Summary) -> dict[str, Entry]:
    return {"state bytes": _entry(cell.state_bytes, "{:,}"), "short conv": Entry(str(cell.short_conv), cell.short_conv)}


def _to_target(cell: Summary) -> dict[str, Entry]:
    steps = _entry(cell.steps_to_target, "{:,}")
    if cell.reached and cell.steps_to_target is None:
        steps = Entry(counted(cell.reached, "seed"))
    return {"to target": steps, "seconds": _entry(cell.seconds_for(cell.steps_to_target), "{:,.1f}")}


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
