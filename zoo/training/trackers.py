"""Experiment trackers, through accelerate."""

import os
from collections.abc import Mapping
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from zoo.runs.run import Run
from zoo.settings.identity import identity
from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError, unknown
from zoo.utils.formatting import as_typed

PROJECT = "mixer-zoo"


def check_trackers(options: TrainerOptions) -> None:
    """Refuse a tracker that is not installed, which accelerate would skip without a word."""
    for name in _names(options):
        if name not in LOGGER_TYPE_TO_CLASS:
            raise unknown("tracker", name, LOGGER_TYPE_TO_CLASS)
        if name not in map(str, get_available_trackers()):
            raise InputError(f"The tracker {name} is not installed: pip install {name}")


class Trackers:
    """A run's trackers. A killed attempt may have logged past its checkpoint, so each logs the whole history anew."""

    def __init__(self, run: Run, history: list[dict[str, Any]]) -> None:
        names = _names(run.config.trainer) if run.accelerator.is_main_process else []
        self.trackers = [_create(name, run) for name in names]
        for tracker in self.trackers:
            tracker.start()
            if tracker.name != "tensorboard":  # where it would show as a second run
                tracker.store_init_configuration(_parameters(run))
        for row in history:
            self.log(row)

    def log(self, row: Mapping[str, Any]) -> None:
        sections = {split: row.get(split, {}) for split in ("train", "validation", "test")}
        sections |= {f"ess/{direction}": row.get("ess", {}).get(direction, {}) for direction in ("forward", "backward")}
        values = {f"{section}/{name}": value for section, scores in sections.items() for name, value in scores.items()}
        for tracker in self.trackers:
            tracker.log(values | ({"lr": row["lr"]} if "lr" in row else {}), step=row["step"])

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()


def _names(options: TrainerOptions) -> list[str]:
    return list(dict.fromkeys([*options.trackers, *(["tensorboard"] if options.tensorboard else [])]))


def _parameters(run: Run) -> dict[str, Any]:
    """The config as numbers and text. MLflow allows no brackets in a key."""
    return {
        key.replace("[", "_").replace("]", ""): value if isinstance(value, int | float) else as_typed(value)
        for key, value in identity(run.config.to_dict()).items()
    }


def _create(name: str, run: Run) -> GeneralTracker:
    tracker, folder = LOGGER_TYPE_TO_CLASS[name], run.folder.path.resolve()
    if name == "tensorboard":
        return tracker("tensorboard", folder, purge_step=0)
    if name == "wandb":
        return tracker(os.environ.get("WANDB_PROJECT", PROJECT), name=folder.name, dir=folder)
    if name == "mlflow":
        return tracker(PROJECT, run_name=folder.name)
    return tracker(PROJECT, str(folder)) if tracker.requires_logging_directory else tracker(PROJECT)
