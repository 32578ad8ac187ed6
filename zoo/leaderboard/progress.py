"""Keep the user and the folder up to date while a suite runs."""

import time
from collections.abc import Sequence
from pathlib import Path

from zoo.leaderboard import formats, page
from zoo.leaderboard.board import editing, read_board
from zoo.leaderboard.cells import Cell, Records
from zoo.leaderboard.cost import cost_lines
from zoo.leaderboard.ranking import summarise
from zoo.leaderboard.records import Board, Finished, Record
from zoo.leaderboard.suite import Suite
from zoo.scoring.metrics import in_words
from zoo.utils.formatting import duration, plain_console
from zoo.utils.io import write_atomically

OUTPUTS = {"leaderboard.csv": formats.as_csv, "leaderboard.md": formats.as_markdown, "leaderboard.html": page.render}


def publish(suite: Suite, cells: Sequence[Cell], folder: Path, outputs: bool = True) -> Board:
    """Summarise the records in `leaderboard.json`, and with `outputs` write the tables and the page."""
    with editing(folder) as board:
        about = suite.model_dump(include={"name", "budget", "seeds", "lrs", "mean", "notes"})
        board.suite = board.suite.model_copy(update=about)
        board.cells = summarise(cells, board)
        for name, render in OUTPUTS.items() if outputs else ():
            write_atomically(folder / name, render(board))
    return board


class Progress:
    """Progress prints a line for each run that ends, wherever it ran, and for each round of a trial."""

    def __init__(self, suite: Suite, cells: Sequence[Cell], folder: Path) -> None:
        self.suite, self.cells, self.folder, self.say = suite, cells, folder, plain_console().print
        board = publish(suite, cells, folder, outputs=False)
        self.seen, total = self._ended(board.runs), self._total(board.runs)
        self.done = {job.name for cell in cells for job in cell.jobs(board.runs) if job.record_in(board.runs)}
        self.done_before, self.started = len(self.done), time.monotonic()
        self.say(f"Suite {suite.name}: {total} runs, of which {len(self.done)} are done, in {folder}")
        for line in cost_lines(cells, board):
            self.say(line)

    def look(self) -> None:
        records = read_board(self.folder).runs
        ended, total = self._ended(records), self._total(records)
        news = {name: record for name, record in ended.items() if record != self.seen.get(name)}
        for name, record in news.items():
            self.done.add(name)
            pace = (time.monotonic() - self.started) / max(len(self.done) - self.done_before, 1)
            left = f"about {duration(pace * max(total - len(self.done), 0))} left"
            self.say(f"{len(self.done):{len(str(total))}}/{total}  {record.job}: {_outcome(record)}  {left}")
        if news:
            self.seen = ended
            publish(self.suite, self.cells, self.folder, outputs=False)

    def _total(self, records: Records) -> int:
        """Count the suite's runs. The count grows when a grid of learning rates is widened."""
        return sum(len(cell.trials(records)) + len(cell.seeds) for cell in self.cells)

    def _ended(self, records: Records) -> dict[str, Record]:
        return {job.name: records[job.name] for cell in self.cells for job in cell.jobs(records) if job.name in records}


def _outcome(record: Record) -> str:
    if not isinstance(record, Finished):
        return str(record)
    ending = f", {record.ending}" if record.ending else ""
    return f"validation {in_words(record.validation)} in {record.steps:,} steps{ending}"
