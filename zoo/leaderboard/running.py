"""What `zoo leaderboard` does."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from zoo.leaderboard import page, tables
from zoo.leaderboard.board import DATA, editing, read_board
from zoo.leaderboard.cells import Cell, Job, cells_of
from zoo.leaderboard.jobs import failed, keep, run_job, time_task
from zoo.leaderboard.ranking import summarise
from zoo.leaderboard.records import Board, Finished, Record, is_final
from zoo.leaderboard.suite import Suite, load_suite, suite_names
from zoo.settings.options import convert
from zoo.sweeps.launcher import Launcher, is_launcher_key
from zoo.tasks.metrics import in_words
from zoo.training.distributed import refuse_several_processes
from zoo.utils.errors import InputError
from zoo.utils.formatting import duration, plain_console
from zoo.utils.io import user_path, write_atomically

OUTPUTS = {"leaderboard.csv": tables.as_csv, "leaderboard.md": tables.as_markdown, "leaderboard.html": page.render}


def leaderboard(settings: Mapping[str, Any]) -> None:
    refuse_several_processes("A suite")
    if "suite" not in settings:
        raise InputError(f"Name a suite, as in: zoo leaderboard suite=smoke. There are: {', '.join(suite_names())}.")
    only_list, retime = (convert(key, settings.get(key, False), bool) for key in ("list", "retime"))
    note = convert("note", settings.get("note"), str | None)
    own = ("suite", "out", "plugins", "list", "retime", "note")
    overrides = {key: value for key, value in settings.items() if key not in own and not is_launcher_key(key)}
    suite = load_suite(str(settings["suite"]), overrides)
    folder = user_path(settings.get("out") or Path("leaderboards", suite.name))
    launcher, cells = Launcher(settings, folder), cells_of(suite, settings.get("plugins", []))
    _check_folder(folder, suite)
    if only_list:
        board = read_board(folder)
        _drop_stale(cells, board)
        _list_jobs(cells, board.runs)
        return

    folder.mkdir(parents=True, exist_ok=True)
    with editing(folder) as board:
        if "note" in settings:
            board.suite.note = note
        _drop_stale(cells, board)
        for job in _to_do(_jobs(cells, board.runs), board.runs):
            board.runs.pop(job.name, None)  # an earlier failure
    progress = _Progress(suite, cells, folder)
    try:
        for group in [[cell] for cell in cells] if launcher.is_serial else [cells]:
            _run(launcher, [job for cell in group for job in cell.trials()], progress)
            _run(launcher, [job for cell in group for job in cell.scored(read_board(folder).runs)], progress)
        _time(launcher, progress, again=retime)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Stopped. What has ended is in {folder}, and the same command continues.") from None
    finally:
        board = _publish(suite, cells, folder)
    tables.show(board)
    progress.say(f"Open {folder / 'leaderboard.html'} in a browser. Beside it are the JSON, CSV and Markdown.")
    if not any(cell.scores for cell in board.cells):
        raise InputError("No mixer has a score. The causes are under the tables.")


def _run(launcher: Launcher, jobs: Sequence[Job], progress: "_Progress") -> None:
    folder = progress.folder
    jobs = _to_do(jobs, read_board(folder).runs)
    for job, outcome in zip(jobs, launcher.map(partial(run_job, folder), jobs, progress.look), strict=True):
        if outcome is not None:
            keep(folder, job, failed(job, outcome))
    progress.look()


def _time(launcher: Launcher, progress: "_Progress", *, again: bool) -> None:
    """Time the mixers, a task at a time and after all training, so that nothing else competes."""
    board = _publish(progress.suite, progress.cells, progress.folder, outputs=False)
    if any(_status(job, board.runs) == "busy" for job in _jobs(progress.cells, board.runs)):
        progress.say("Another process is still training, so the mixers are not timed yet.")
        return
    scored = [(cell, shown.speed) for cell, shown in zip(progress.cells, board.cells, strict=True) if shown.scores]
    for task in dict.fromkeys(cell.task for cell, speed in scored if again or not speed.tokens_per_second):
        progress.say(f"Timing the mixers on {task}")
        for outcome in launcher.map(partial(time_task, progress.folder), [[c for c, _ in scored if c.task == task]]):
            if outcome is not None:
                progress.say(f"The timing failed. {outcome}")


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


def _jobs(cells: Sequence[Cell], records: Mapping[str, Record]) -> list[Job]:
    return [job for cell in cells for job in cell.trials() + cell.scored(records)]


def _drop_stale(cells: Sequence[Cell], board: Board) -> None:
    """Drop the records that have a job's name and another config or other data, and their cells' speeds."""
    for cell in cells:
        for job in cell.possible_jobs():
            if job.name in board.runs and not job.is_described_by(board.runs[job.name]):
                del board.runs[job.name]
                board.speeds.get(cell.task, {}).pop(cell.config.name, None)


def _status(job: Job, records: Mapping[str, Record]) -> str:
    return records[job.name].status if job.name in records else "to do"


def _to_do(jobs: Sequence[Job], records: Mapping[str, Record]) -> list[Job]:
    return list({job.name: job for job in jobs if not is_final(records.get(job.name))}.values())


def _list_jobs(cells: Sequence[Cell], records: Mapping[str, Record]) -> None:
    say = plain_console().print
    for cell in cells:
        for job in cell.trials() + cell.scored(records):
            say(f"{_status(job, records):14}{job.title}")
        for seed in cell.seeds if _to_do(cell.trials(), records) else ():
            say(f"{'to do':14}{cell.task}, {cell.mixer}, the best lr, seed {seed}")


def _publish(suite: Suite, cells: Sequence[Cell], folder: Path, outputs: bool = True) -> Board:
    with editing(folder) as board:
        board.suite = board.suite.model_copy(update=suite.model_dump(include={"name", "seeds", "lrs", "notes"}))
        board.cells = summarise(cells, board)
        for name, render in OUTPUTS.items() if outputs else ():
            write_atomically(folder / name, render(board))
    return board


class _Progress:
    """A line for each run that ends, wherever it ran."""

    def __init__(self, suite: Suite, cells: Sequence[Cell], folder: Path) -> None:
        self.suite, self.cells, self.folder, self.say = suite, cells, folder, plain_console().print
        self.total = sum(len(cell.trials()) + len(cell.seeds) for cell in cells)
        self.seen = self._ended(_publish(suite, cells, folder, outputs=False).runs)
        self.done = {name for name, record in self.seen.items() if is_final(record)}
        self.done_before, self.started = len(self.done), time.monotonic()
        self.say(f"Suite {suite.name}: {self.total} runs, of which {len(self.done)} are done, in {folder}")

    def look(self) -> None:
        ended = self._ended(read_board(self.folder).runs)
        news = {name: record for name, record in ended.items() if record != self.seen.get(name)}
        for name, record in news.items():
            self.done.add(name)
            pace = (time.monotonic() - self.started) / (len(self.done) - self.done_before)
            left = f"about {duration(pace * (self.total - len(self.done)))} left"
            outcome = f"validation {in_words(record.validation)}" if isinstance(record, Finished) else str(record)
            self.say(f"{len(self.done):{len(str(self.total))}}/{self.total}  {record.job}: {outcome}  {left}")
        if news:
            self.seen = ended
            _publish(self.suite, self.cells, self.folder, outputs=False)

    def _ended(self, records: Mapping[str, Record]) -> dict[str, Record]:
        return {job.name: records[job.name] for job in _jobs(self.cells, records) if job.name in records}
