"""Run jobs one after another, or through one of Hydra's launchers."""

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar

import filelock
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from zoo.settings import hydra_adapter
from zoo.utils.errors import InputError, needs_extra, unknown
from zoo.utils.io import write_atomically
from zoo.utils.words import as_typed

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

CHOICE, OPTIONS = "hydra/launcher", "hydra.launcher."
EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}
SECONDS_BETWEEN_LOOKS = 3
# Hydra is only to launch: a run keeps its own config and log.
QUIET = ["hydra.output_subdir=null", "hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none"]


class KilledError(InputError):
    """A KilledError is the outcome of a job whose process died."""


def is_time_limit(error: BaseException) -> bool:
    """Test whether the error is what submitit raises inside a job whose time is up."""
    return type(error).__name__ == "UncompletedJobError"


def is_launcher_key(key: str) -> bool:
    return key == CHOICE or key.startswith(OPTIONS)


class Launcher:
    """A Launcher runs jobs, and keeps its logs under `folder`.

    The settings `hydra/launcher=NAME` and `hydra.launcher.OPTION=VALUE` choose and configure it.
    """

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        given = {key: value for key, value in settings.items() if is_launcher_key(key)}
        name = given.pop(CHOICE, "basic")
        self.is_serial = name == "basic"
        if self.is_serial and given:
            raise InputError(f"{next(iter(given))} needs a launcher. Add one, as in {CHOICE}=joblib.")
        self.config = None if self.is_serial else _compose(name, given, folder)

    def map(
        self, work: Callable[[Job], Outcome], jobs: Sequence[Job], look: Callable[[], None] = lambda: None
    ) -> list[Outcome | KilledError]:
        """Do the work for each job. `look` is called whenever a job may have ended."""
        if self.config is None or not jobs:
            outcomes: list[Outcome | KilledError] = []
            for job in jobs:
                outcomes.append(work(job))
                look()
            return outcomes

        def watch() -> None:
            while not ended.wait(SECONDS_BETWEEN_LOOKS):
                look()

        ended, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            logs = Path(self.config.hydra.sweep.dir).resolve()
            logs.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=logs, ignore_cleanup_errors=True) as folder:
                return self._see_through(work, [_Slot(job, Path(folder, str(n))) for n, job in enumerate(jobs)])
        finally:
            ended.set()
            watcher.join()
            look()

    def _see_through(self, work: Callable[[Job], Outcome], slots: list["_Slot[Job]"]) -> list[Outcome | KilledError]:
        """Launch jobs until all have ended.

        One dead process stops a whole launch. The jobs that were under way are then launched again, one at a time.
        """
        assert self.config is not None
        while left := [slot for slot in slots if not slot.has_ended()]:
            suspect = next((slot for slot in left if slot.has_begun()), None)
            batch = [suspect] if suspect else left
            error = self._launch(work, batch)
            if error and suspect:
                cause = f"{type(error).__name__}; see {self.config.hydra.sweep.dir}"
                suspect.end(KilledError(f"Its process died twice, perhaps for lack of memory or time ({cause})."))
            elif error and not any(slot.has_begun() for slot in batch):
                raise InputError(f"The launcher started no job: {' '.join(str(error).split())}") from error
        return [slot.outcome() for slot in slots]

    def _launch(self, work: Callable[[Job], Outcome], slots: list["_Slot[Job]"]) -> Exception | None:
        """Launch the jobs, and return the error that stopped a job's process, if any. Other errors are raised."""
        assert self.config is not None
        try:
            returns = hydra_adapter.launch(self.config, partial(_run_job, work, slots), len(slots))
        except Exception as error:
            return error
        try:
            for returned in returns:
                returned.return_value  # noqa: B018 (raises what a job raised)
        except RuntimeError as error:
            if not is_time_limit(error):
                raise
            return error
        return None


@dataclass(frozen=True)
class _Slot(Generic[Job]):
    """A _Slot keeps a job's progress in files, which outlive the job's process."""

    job: Job
    path: Path

    def run(self, work: Callable[[Job], Any]) -> None:
        with filelock.FileLock(self.path.with_suffix(".lock")):  # a cluster may still be running an earlier launch
            if not self.has_ended():
                self.path.with_suffix(".begun").touch()
                self.end(work(self.job))

    def end(self, outcome: Any) -> None:
        write_atomically(self.path, pickle.dumps(outcome))

    def has_begun(self) -> bool:
        return self.path.with_suffix(".begun").exists()

    def has_ended(self) -> bool:
        return self.path.exists()

    def outcome(self) -> Any:
        return pickle.loads(self.path.read_bytes())


def _run_job(work: Callable[[Job], Any], slots: Sequence[_Slot[Job]], config: DictConfig) -> None:
    slots[config.job].run(work)


def _compose(name: str, options: Mapping[str, Any], folder: Path) -> DictConfig:
    installed = hydra_adapter.choices_in(CHOICE)
    if name not in installed:
        if name in EXTRAS:
            raise needs_extra(f"{CHOICE}={name}", EXTRAS[name])
        raise unknown("launcher", name, {*installed, *EXTRAS})
    overrides = [f"{CHOICE}={name}", f"hydra.sweep.dir={_quoted(str(folder / '.launcher'))}", *QUIET]
    overrides += [f"++{key}={_quoted(value)}" for key, value in options.items()]
    try:
        known = hydra_adapter.compose(None, overrides[:1]).hydra.launcher
        for key in options:
            if key.split(".")[2] not in known:
                raise unknown("key", key, (OPTIONS + option for option in known if not option.startswith("_")))
        return hydra_adapter.compose(None, overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"Cannot set up the {name} launcher: {str(error).splitlines()[0]}") from error


def _quoted(value: Any) -> str:
    return hydra_adapter.quoted(value) if isinstance(value, str) else as_typed(value)
