"""Collect the finished runs under some folders into one table."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from zoo.leaderboard.board import DATA, read_board
from zoo.leaderboard.jobs import RUNS
from zoo.leaderboard.records import Board, Finished, Summary, last_finished
from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.runs.folder import CONFIG, FIRST_STAGE, RESULT, RunFolder
from zoo.runs.migration import upgrade_config
from zoo.runs.sizes import short_conv_taps
from zoo.settings.identity import INCIDENTAL, PATHS, flat_settings
from zoo.settings.naming import names_by_settings
from zoo.settings.plugins import PathLike
from zoo.tasks import TASKS
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.words import as_typed

ESS_COLUMNS = {"ess": "entropy", "total_ess": "total", "tss": "tss"}
SECTIONS = ("mixer", "task", "model", "trainer")
SOURCES = ("plugins", "data", "init", "teacher", "layers", "repeat")  # these tell runs with equal settings apart


class _Found(NamedTuple):
    config: dict[str, Any] | None  # the first release's leaderboards have none
    columns: dict[str, Any]


def results(*folders: PathLike) -> pd.DataFrame:
    """Return a row for each finished run under the folders, which may be runs, sweeps or leaderboards.

    The columns are `name`, `mixer`, `task` and `seed`; the test scores, such as `accuracy`, and `validation.accuracy`;
    `params`, `state_bytes`, `short_conv`, `steps` and `seconds`; `ess` per channel, `total_ess` and `tss`; and every
    setting by its key, such as `mixer.state_size`.

    Example:
        >>> zoo.results("runs").groupby("mixer").accuracy.mean()
    """
    if not folders:
        raise InputError('Name a folder of runs, as in zoo.results("runs").')
    found = [run for folder in folders for run in _runs_under(user_path(folder))]
    if not found:
        raise InputError(f"There is no finished run in {', '.join(map(str, folders))}.")
    names = iter(names_by_settings([run.config for run in found if run.config]))
    rows = [
        {"name": next(names) if config else columns["mixer"]} | columns | _settings(config, columns)
        for config, columns in found
    ]
    table = pd.DataFrame(rows)
    if "data" in table:  # files count by their content, so copies in other places are shown by the first one's path
        paths, has_data = table.columns.intersection(PATHS), table["data"].notna()
        table.loc[has_data, paths] = table[has_data].groupby("data")[paths].transform("first")
    settings = [column for column in table if is_setting(column)]
    same_run = ["mixer", "task", "seed", *settings]
    table = table.drop_duplicates([*same_run, "steps", "loss"], ignore_index=True)
    table["repeat"] = table.groupby(same_run, dropna=False).cumcount() + 1  # as after an edit that no hash covers
    return table[[column for column in table if column not in settings] + sorted(settings, key=_section_number)]


def is_setting(column: str) -> bool:
    return column in SOURCES or (column not in SECTIONS and column.startswith(SECTIONS) and "." in column)


def _section_number(column: str) -> int:
    return next((number for number, section in enumerate(SECTIONS) if column.startswith(section)), len(SECTIONS))


def _runs_under(folder: Path) -> Iterator[_Found]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one that zoo train or zoo leaderboard wrote.")
    for place, folders, files in os.walk(folder):
        folders.sort()
        if DATA in files:
            yield from _runs_of_board(read_board(Path(place)), Path(place))
            folders[:] = [name for name in folders if name != RUNS]  # it also holds trials, and runs that were replaced
        elif CONFIG in files and RESULT in files:
            yield _run_in(RunFolder(Path(place)))
        folders[:] = [name for name in folders if name != FIRST_STAGE]


def _run_in(folder: RunFolder) -> _Found:
    config, result = folder.read_config(), folder.read_result()
    columns = {"mixer": result.mixer, "task": result.task, "seed": result.seed} | _scores(result)
    columns |= {"short_conv": short_conv_taps(config), "steps": result.steps, "seconds": result.seconds}
    return _Found(config, columns | _ess(result.ess.get("forward")) | {"lr_is_tuned": False, "path": str(folder.path)})


def _runs_of_board(board: Board, folder: Path) -> Iterator[_Found]:
    for cell in board.cells:
        for name, run in _scored_runs(board, cell):
            config = run.config and upgrade_config(run.config)
            seed = config["seed"] if config else int(run.job.rpartition(" ")[2])
            columns = {"mixer": cell.family or cell.mixer, "task": cell.task_family or cell.task, "seed": seed}
            columns |= _scores(run) | {
                f"{cell.chosen_by.name}@{length}": score for length, score in run.by_length.items()
            }
            columns |= {"short_conv": config and short_conv_taps(config), "steps": run.steps, "seconds": run.seconds}
            columns |= {"tokens_per_second": cell.speed.tokens_per_second, "peak_mib": cell.speed.peak_mib}
            columns |= _ess(run.ess.model_dump()["forward"])
            is_tuned = len(cell.pretrained_lrs or board.suite.lrs) > 1
            path = folder / RUNS / name
            yield _Found(config, columns | {"lr_is_tuned": is_tuned, "path": str(path) if path.exists() else None})


def _scored_runs(board: Board, cell: Summary) -> Iterator[tuple[str, Finished]]:
    names = cell.runs
    if names is None:  # a board that does not list them. Of runs with one title, the cell has the score of its own
        title = f"{cell.task}, {cell.mixer}, lr {cell.lr or 0:g}, seed "
        names = [name for name, record in board.runs.items() if record.job.startswith(title)]
    for name in names:
        run = last_finished(board.runs.get(name))
        if run and run.test and run.test[cell.metric] in cell.scores:
            yield name, run


def _scores(run: Any) -> dict[str, Any]:
    validation = {f"validation.{name}": score for name, score in run.validation.items()}
    return {**run.test, **validation, "params": run.params, "state_bytes": run.state_bytes}


def _ess(averages: Mapping[str, Any] | None) -> dict[str, Any]:
    return {column: (averages or {}).get(name) for column, name in ESS_COLUMNS.items()}


def _settings(config: dict[str, Any] | None, columns: Mapping[str, Any]) -> dict[str, Any]:
    if config is None:
        return {}
    left_out = {*columns, *(f"trainer.{name}" for name in INCIDENTAL)}
    settings = {key: value for key, value in flat_settings(config).items() if key not in left_out}
    names = [(MIXERS, spec["name"]) for spec in as_specs(config["mixer"])] + [(TASKS, config["task"]["name"])]
    is_built_in = all(name in registry and registry.is_built_in(name) for registry, name in names)
    sources = {
        "plugins": not is_built_in and sorted(plugin["sha256"] for plugin in config["plugins"]),
        "data": config["data"],
        "init": config.get("init") and config["init"]["sha256"],
        "teacher": config.get("teacher"),
    }
    hashes = {key: hashlib.sha256(repr(value).encode()).hexdigest()[:6] for key, value in sources.items() if value}
    settings |= {"layers": config["pretrained"]["layers"]} if config.get("pretrained") else {}
    return {
        key: as_typed(value) if isinstance(value, list | dict) else value for key, value in settings.items()
    } | hashes
