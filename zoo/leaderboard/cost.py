"""Estimate what the rest of a suite will cost, before it starts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo.leaderboard.cells import Cell
from zoo.leaderboard.records import Board, Finished
from zoo.utils.formatting import duration

ASSUMED_SPEED = 10**6  # tokens a second: only to give a count of tokens a scale


class Cost(NamedTuple):
    """A Cost holds what training takes, if no run stops before its cap and no grid is widened."""

    steps: int
    tokens: int
    seconds: float | None  # None where a mixer has not been timed


def cost_of(cells: Sequence[Cell], board: Board) -> Cost:
    steps, tokens, seconds, is_timed = 0, 0, 0.0, True
    for cell in cells:
        own, speed = _steps_left(cell, board), board.speed_of(cell.task, cell.config.name)
        steps += own
        tokens += own * cell.config.trainer.batch_size * cell.seq_len
        seconds += own * (speed.step_ms or 0) / 1000
        is_timed &= bool(speed.step_ms or speed.status or not own)  # one that cannot take a step costs nothing
    return Cost(steps, tokens, seconds if is_timed else None)


def _steps_left(cell: Cell, board: Board) -> int:
    def left(name: str, steps: int) -> int:
        record = board.runs.get(name)
        return max(steps - record.steps, 0) if isinstance(record, Finished) else steps

    cap, trials = cell.config.trainer.max_steps, cell.trials(board.runs)
    if cell.chosen_lr(board.runs) is not None:
        return sum(left(job.name, cap) for job in cell.scored(board.runs) if not job.record_in(board.runs))
    if all(job.record_in(board.runs) for job in trials):  # all diverged
        return 0
    return cap * len(cell.seeds) + sum(left(job.name, cell.rounds[-1]) for job in trials)


def in_words(cost: Cost) -> str:
    text = f"up to {cost.steps:,} steps on {cost.tokens / 1e6:,.1f} million tokens"
    if cost.seconds is None:
        return f"{text}, or {duration(cost.tokens / ASSUMED_SPEED)} if the device takes a million tokens a second"
    return f"{text}, or {duration(cost.seconds)} on one device at the measured speeds"


def cost_lines(cells: Sequence[Cell], board: Board) -> Iterator[str]:
    """Yield a line for the total cost, then one for each of several tasks. With no training left, yield none."""
    total, tasks = cost_of(cells, board), list(dict.fromkeys(cell.task for cell in cells))
    if not total.steps:
        return
    advice = " estimate=true times a step of each mixer, and stops." if total.seconds is None else ""
    yield f"Training takes {in_words(total)}, besides validation, tests and any further learning rates.{advice}"
    for task in tasks if len(tasks) > 1 else ():
        if (cost := cost_of([cell for cell in cells if cell.task == task], board)).steps:
            yield f"  {task}: {in_words(cost)}"
