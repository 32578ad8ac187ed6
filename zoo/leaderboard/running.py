"""Carry out `zoo leaderboard`."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from zoo.leaderboard import formats
from zoo.leaderboard.board import DATA, editing, read_board
from zoo.leaderboard.cells import Cell, Job, Records, cells_of
from zoo.leaderboard.cost import cost_lines
from zoo.leaderboard.jobs import failed, keep, run_job, time_task
from zoo.leaderboard.progress import OUTPUTS, Progress, publish
from zoo.leaderboard.records import Board, last_finished
from zoo.leaderboard.suite import COMMAND_KEYS, Suite, load_suite, suite_names
from zoo.runs.migration import earlier_name, upgrade_config
from zoo.settings.options import convert
from zoo.sweeps.launcher import Launcher, is_launcher_key
from zoo.training.distributed import refuse_several_processes
from zoo.utils.errors import InputError
from zoo.utils.formatting import plain_console, some_of
from zoo.utils.io import user_path

FAULTS = ("failed", "killed", "out of memory")  # divergence is a result, and not a fault


def leaderboard(settings: Mapping[str, Any]) -> None:
    refuse_several_processes("A suite")
    if "suite" not in settings:
        raise InputError(f"Name a suite, as in: zoo leaderboard suite=smoke. There are: {', '.join(suite_names())}.")
    only_list, estimate, retime = (
        convert(key, settings.get(key, False), bool) for key in ("list", "estimate", "retime")
    )
    note = convert("note", settings.get("note"), str | None)
    overrides = {key: value for key, value in settings.items() if key not in COMMAND_KEYS and not is_launcher_key(key)}
    suite = _without_missing_data(load_suite(str(settings["suite"]), overrides), is_chosen="tasks" in overrides)
    folder = user_path(settings.get("out") or Path("leaderboards", suite.name))
    _check_folder(folder, suite)
    board = read_board(folder)
    suite.budget = suite.budget or (board.suite.budget if board.suite.name else "converge")
    launcher, cells = Launcher(settings, folder), cells_of(suite, settings.get("plugins", []))
    if all(cell.is_skipped for cell in cells):
        raise InputError(f"The suite {suite.name} skips these cells for their cost. Add skip=null to train them.")
    _drop_stale(cells, board)
    _check_caps(cells, board.runs, folder)
    if only_list:
        _list_jobs(cells, board)
        return

    folder.mkdir(parents=True, exist_ok=True)
    with editing(folder) as board:
        if "note" in settings:
            board.suite.note = note
        _drop_stale(cells, board)
        for job in _to_do(cells, board.runs):
            if earlier := last_finished(board.runs.pop(job.name, None)):  # a failure is forgotten
                board.runs[job.name] = earlier
    if estimate:
        _estimate(launcher, suite, cells, folder)
        return
    progress = Progress(suite, cells, folder)
    try:
        for group in [[cell] for cell in cells] if launcher.is_serial else [cells]:
            _run(launcher, group, progress)
        _time(launcher, progress, again=retime)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Stopped. What has ended is in {folder}, and the same command continues.") from None
    finally:
        board = publish(suite, cells, folder)
    formats.show(board)
    progress.say(f"Open {folder / 'leaderboard.html'} in a browser. Beside it are the JSON, CSV and Markdown.")
    progress.say(f"For a figure and a LaTeX table: {shlex.join(['zoo', 'report', str(folder), 'out=figure'])}")
    if not any(cell.scores for cell in board.cells):
        raise InputError("No mixer has a score. The causes are under the tables.")
    if failures := [f"{cell.mixer} on {cell.task}" for cell in board.cells if cell.status in FAULTS]:
        raise InputError(
            f"Failed: {some_of(failures)}. The causes are under the tables, and the other cells are saved."
        )


def _without_missing_data(suite: Suite, *, is_chosen: bool) -> Suite:
    for task in list(suite.tasks):
        if keys := suite.missing_keys(task):
            needs = " and ".join(f"{key}=" for key in keys)
            if is_chosen or len(suite.tasks) == 1:
                raise InputError(f"The task {task} needs {needs}.")
            plain_console().print(f"The task {task} is left out: it needs {needs}.")
            del suite.tasks[task]
    return suite


def _run(launcher: Launcher, cells: Sequence[Cell], progress: Progress) -> None:
    """Launch rounds of jobs, since each round's records decide the next. A job that fails is not tried twice."""
    folder = progress.folder
    tried: set[tuple[str, int]] = set()
    while jobs := [job for job in _to_do(cells, read_board(folder).runs) if (job.name, job.steps) not in tried]:
        tried |= {(job.name, job.steps) for job in jobs}
        for job, outcome in zip(jobs, launcher.map(partial(run_job, folder), jobs, progress.look), strict=True):
            if outcome is not None:
                keep(folder, job, failed(job, outcome))
    progress.look()


def _estimate(launcher: Launcher, suite: Suite, cells: Sequence[Cell], folder: Path) -> None:
    _time_tasks(launcher, folder, cells, is_estimate=True)
    board = publish(suite, cells, folder, outputs=False)
    failures = [f"{cell.mixer} on {cell.task}: {cell.speed.message}" for cell in board.cells if cell.speed.message]
    plain_console().print("\n".join([*failures, *cost_lines(cells, board)]) or "No training is left.")


def _time(launcher: Launcher, progress: Progress, *, again: bool) -> None:
    """Time the mixers after all training, so that nothing else competes."""
    board = publish(progress.suite, progress.cells, progress.folder, outputs=False)
    if any(_status(job, board.runs) == "busy" for job in _to_do(progress.cells, board.runs)):
        progress.say("Another process is still training, so the mixers are not timed yet.")
        return
    scored = [
        (cell, shown.speed)
        for cell, shown in zip(progress.cells, board.cells, strict=True)
        if shown.scores or (cell.is_skipped and not cell.converges)  # under a fixed budget, its cost is shown
    ]
    tasks = {cell.task for cell, speed in scored if again or speed.is_estimate or not speed.tokens_per_second}
    _time_tasks(launcher, progress.folder, [cell for cell, _ in scored if cell.task in tasks])


def _time_tasks(launcher: Launcher, folder: Path, cells: Sequence[Cell], is_estimate: bool = False) -> None:
    say, work = plain_console().print, partial(time_task, folder, is_estimate=is_estimate)
    for task in dict.fromkeys(cell.task for cell in cells):
        say(f"Timing the mixers on {task}")
        for outcome in launcher.map(work, [[cell for cell in cells if cell.task == task]]):
            if outcome is not None:
                say(f"The timing failed. {outcome}")


def _check_folder(folder: Path, suite: Suite) -> None:
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"out={folder} must be a folder. To continue from a {DATA}, name the folder that holds it.")
    stored = read_board(folder).suite.name
    if stored not in (None, suite.name):
        raise InputError(f"{folder} holds the suite {stored}, not {suite.name}. Choose another out=DIR.")
    if not (folder / DATA).exists() and not (folder / "runs").exists():
        for name in OUTPUTS:
            if (folder / name).exists():
                raise InputError(f"{folder / name} exists, and would be overwritten. Choose another out=DIR.")


def _check_caps(cells: Sequence[Cell], records: Records, folder: Path) -> None:
    """Refuse a `trainer.max_steps` that a run has passed, since its score would stand beside those of shorter runs."""
    past = [
        (record.steps, cell)
        for cell in cells
        for job in cell.possible_jobs()
        if (record := last_finished(records.get(job.name))) and record.steps > job.steps
    ]
    if past:
        steps, cell = max(past, key=lambda pair: pair[0])
        raise InputError(
            f"In {folder}, {cell.mixer} has taken {steps:,} steps on {cell.task}, more than the cap. "
            f"Add {shlex.quote(f'{cell.task_family}.trainer.max_steps={steps}')} or more, or choose another out=DIR."
        )


def _drop_stale(cells: Sequence[Cell], board: Board) -> None:
    """Drop the records that have a job's name and another config or other data, and their cells' speeds."""
    for cell in cells:
        for job in cell.possible_jobs():
            if job.config.plugins and (record := board.runs.pop(earlier_name(job.config), None)):
                record.config = record.config and upgrade_config(record.config)
                board.runs.setdefault(job.name, record)
            if job.name in board.runs and not job.is_described_by(board.runs[job.name]):
                del board.runs[job.name]
                board.speeds.get(cell.task, {}).pop(cell.config.name, None)


def _status(job: Job, records: Records) -> str:
    if failure := job.failure_in(records):
        return failure.status
    return "finished" if job.record_in(records) else "to do"


def _to_do(cells: Sequence[Cell], records: Records) -> list[Job]:
    return list({job.name: job for cell in cells for job in cell.jobs(records) if job.is_owed(records)}.values())


def _list_jobs(cells: Sequence[Cell], board: Board) -> None:
    say, records = plain_console().print, board.runs
    for cell in cells:
        for job in cell.jobs(records):
            say(f"{_status(job, records):14}{job.title}")
        for seed in cell.seeds if _to_do([cell], records) and cell.chosen_lr(records) is None else ():
            say(f"{'to do':14}{cell.task}, {cell.mixer}, the best lr, seed {seed}")
    for line in cost_lines(cells, board):
        say(line)
