"""Group runs into panels, lines and points. Only runs that differ in nothing but their seed share a point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from zoo.reporting.results import SOURCES, is_setting
from zoo.utils.words import as_typed

# A line is split first by what says least about the mixer.
SPLITTING_ORDER = (*SOURCES, "trainer.", "model.", "mixer")


class Point(NamedTuple):
    panel: str
    line: str
    settings: dict[str, Any]  # those that change along its line
    runs: pd.DataFrame  # one for each seed


def points_of(table: pd.DataFrame, xs: Sequence[str]) -> list[Point]:
    """Group the runs. A panel is a task, and a line is a mixer, unless other settings tell them apart at equal x."""
    points = []
    exact = [x if is_setting(x) or x in ("mixer", "params") else "state_bytes" for x in xs]  # ESS differs by seed
    for task, of_task in table.groupby("task", sort=False):
        of_data = [key for key in varying(of_task) if key.startswith("task.") or key == "data"]
        for panel, of_panel in _split(task, of_task, _needed(of_task, of_data, list(filter(is_setting, xs)), xs)):
            for mixer, of_mixer in of_panel.groupby("mixer", sort=False):
                keys = sorted(varying(of_mixer), key=_place)
                for line, of_line in _split(mixer, of_mixer, _needed(of_mixer, keys, exact, xs)):
                    along = varying(of_line)
                    of_line = of_line.sort_values([key for key in along if of_line[key].dtype != object], kind="stable")
                    points += [Point(panel, line, dict(runs.iloc[0][along]), runs) for runs in _groups(of_line, along)]
    return points


def varying(runs: pd.DataFrame) -> list[str]:
    """Name the settings that differ between the runs, without those that follow from others."""
    keys = [key for key in runs if is_setting(key) and runs[key].nunique(dropna=False) > 1]
    derived = {key for key in keys if key.endswith(".seq_len")}
    if "model.parameters" in runs and runs["model.parameters"].notna().all():
        derived.add("model.mlp_ratio")
    if "trainer.patience" in runs and runs["trainer.patience"].notna().all():
        derived |= {"trainer.max_steps"} if (runs["trainer.schedule"] == "constant").all() else set()  # it is a cap
    if "init" in keys and "task.token_dropout" in keys:  # a published mixer brings its own
        by_start = runs.groupby("init", dropna=False)["task.token_dropout"].nunique()
        derived |= {"task.token_dropout"} if (by_start <= 1).all() else set()
    if runs["lr_is_tuned"].all():
        derived.add("trainer.lr")
    kept = [key for key in keys if key not in derived]
    return keys if runs.duplicated(["mixer", "task", "seed", *kept]).any() else kept


def short_name(key: str) -> str:
    return key.rpartition(".")[2]


def shown(value: Any) -> str:
    """Write a setting as it is typed. Pandas makes floats of the integers in a column with gaps."""
    if pd.isna(value):
        return "null"
    value = value.item() if hasattr(value, "item") else value
    return as_typed(int(value) if isinstance(value, float) and value.is_integer() else value)


def _needed(runs: pd.DataFrame, keys: list[str], given: Sequence[str], xs: Sequence[str]) -> list[str]:
    """Choose the keys that still tell runs apart once `given` is known."""
    chosen: list[str] = []
    for key in keys:
        known = [[x, *chosen] for x in given] or [chosen]
        if key not in xs and any(len(_groups(runs, [*own, key])) > len(_groups(runs, own)) for own in known):
            chosen.append(key)
    return chosen


def _place(key: str) -> int:
    return next((place for place, start in enumerate(SPLITTING_ORDER) if key.startswith(start)), 0)


def _groups(runs: pd.DataFrame, keys: Sequence[str]) -> list[pd.DataFrame]:
    return [group for _, group in runs.groupby(list(dict.fromkeys(keys)), sort=False, dropna=False)] if keys else [runs]


def _split(name: Any, runs: pd.DataFrame, keys: list[str]) -> list[tuple[str, pd.DataFrame]]:
    return [
        (", ".join([name, *(f"{short_name(key)}={shown(group[key].iloc[0])}" for key in keys)]), group)
        for group in _groups(runs, keys)
    ]
