"""Log a run to experiment trackers, through accelerate."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from zoo.runs.devices import PrivateAccelerator, is_main_process
from zoo.runs.run import Run
from zoo.settings.identity import identity
from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError, unknown
from zoo.utils.words import as_typed

PROJECT = "mixer-zoo"


def check_trackers(options: TrainerOptions) -> None:
    """Refuse a tracker that is not installed, which accelerate would skip without a word."""
    for name in _names(options):
        if name not in LOGGER_TYPE_TO_CLASS:
            raise unknown("tracker", name, LOGGER_TYPE_TO_CLASS)
        if name not in map(str, get_available_trackers()):
            raise InputError(f"The tracker {name} is not installed: pip install {name}")


@dataclass
class Trackers:
    """Trackers sends the same rows to each of a run's trackers."""

    trackers: list[GeneralTracker]
    accelerator: PrivateAccelerator

    def log(self, row: Mapping[str, Any]) -> None:
        sections = {split: row.get(split, {}) for split in ("train", "validation", "test")}
        sections |= {f"ess/{direction}": row.get("ess", {}).get(direction, {}) for direction in ("forward", "backward")}
        values = {f"{section}/{name}": value for section, scores in sections.items() for name, value in scores.items()}
        with self.accelerator.own_state():
            for tracker in self.trackers:
                tracker.log(values | ({"lr": row["lr"]} if "lr" in row else {}), step=row["step"])


@contextmanager
def open_trackers(run: Run, history: list[dict[str, Any]]) -> Iterator[Trackers]:
    """Start a run's trackers. A killed attempt may have logged past its checkpoint, so each gets the history anew."""
    with ExitStack() as stack:
        names = _names(run.config.trainer) if is_main_process() else []
        trackers = Trackers([stack.enter_context(_tracking(name, run)) for name in names], run.accelerator)
        for row in history:
            trackers.log(row)
        yield trackers


@contextmanager
def _tracking(name: str, run: Run) -> Iterator[GeneralTracker]:
    """Start one tracker, and tell it in the end how the run went."""
    with run.accelerator.own_state():
        tracker = _create(name, run)
        tracker.start()
    status = "FAILED"
    try:
        if name not in ("tensorboard", "wandb"):  # TensorBoard would show a second run, and W&B has it already
            with run.accelerator.own_state():
                tracker.store_init_configuration(_parameters(run))
        yield tracker
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        with run.accelerator.own_state():
            _finish(tracker, status)


def _finish(tracker: GeneralTracker, status: str) -> None:
    """End a tracker's run with one of MLflow's statuses. accelerate's own `finish` always reports success."""
    if tracker.name == "mlflow":
        import mlflow

        mlflow.end_run(status)
    elif tracker.name == "wandb":
        tracker.tracker.finish(exit_code=int(status != "FINISHED"))
    else:
        tracker.finish()


def _names(options: TrainerOptions) -> list[str]:
    return list(dict.fromkeys([*options.trackers, *(["tensorboard"] if options.tensorboard else [])]))


def _parameters(run: Run) -> dict[str, Any]:
    """Return the config as numbers and text. MLflow allows no brackets in a key."""
    return {
        key.replace("[", "_").replace("]", ""): value if isinstance(value, int | float) else as_typed(value)
        for key, value in identity(run.config.to_dict()).items()
    }


def _create(name: str, run: Run) -> GeneralTracker:
    tracker, folder = LOGGER_TYPE_TO_CLASS[name], run.folder.path.resolve()
    if name == "tensorboard":
        return tracker("tensorboard", folder, purge_step=0)
    if name == "wandb":
        project = os.environ.get("WANDB_PROJECT", PROJECT)
        # Without `create_new`, it would take over the caller's run and finish it.
        return tracker(project, name=folder.name, dir=folder, config=_parameters(run), reinit="create_new")
    if name == "mlflow":
        import mlflow

        return tracker(PROJECT, run_name=folder.name, nested_run=mlflow.active_run() is not None)
    return tracker(PROJECT, str(folder)) if tracker.requires_logging_directory else tracker(PROJECT)
