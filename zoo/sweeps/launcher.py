"""Running jobs one after another, or through one of Hydra's launchers."""

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar

import filelock
from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from zoo.settings import presets
from zoo.utils.errors import InputError, needs_extra, unknown
from zoo.utils.formatting import as_typed
from zoo.utils.io import write_atomically

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

CHOICE, OPTIONS = "hydra/launcher", "hydra.launcher."
EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}
SECONDS_BETWEEN_LOOKS = 3
# Hydra is only to launch: a run keeps its own config and log.
QUIET = ["hydra.output_subdir=null", "hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none"]


class KilledError(InputError):
    """The outcome of a job whose process died."""


def is_launcher_key(key: str) -> bool:
    return key == CHOICE or key.startswith(OPTIONS)


class Launcher:
    """Chosen by `hydra/launcher=NAME` and `hydra.launcher.OPTION=VALUE`. Its logs go under `folder`."""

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
        """`look` is called whenever a job may have ended."""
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
        """A launcher gives up on all jobs when one process dies. Those under way then go again, one at a time."""
        assert self.config is not None
        context = HydraContext(config_loader=presets.loader(), callbacks=Callbacks(self.config))
        while left := [slot for slot in slots if not slot.has_ended()]:
            suspect = next((slot for slot in left if slot.has_begun()), None)
            batch = [suspect] if suspect else left
            launcher = Plugins.instance().instantiate_launcher(context, partial(_run_job, work, batch), self.config)
            try:
                returns = launcher.launch([[f"+job={number}"] for number in range(len(batch))], initial_job_idx=0)
            except Exception as error:
                cause = f"{type(error).__name__}; see {self.config.hydra.sweep.dir}"
                if suspect:
                    suspect.end(KilledError(f"Its process died twice, perhaps for lack of memory or time ({cause})."))
                elif not any(slot.has_begun() for slot in batch):
                    raise InputError(f"The launcher started no job: {' '.join(str(error).split())}") from error
            else:
                for returned in returns:
                    returned.return_value  # noqa: B018 (raises what a job raised)
        return [slot.outcome() for slot in slots]


@dataclass(frozen=True)
class _Slot(Generic[Job]):
    """A job's progress, in files, since these outlive its process."""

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
    Plugins.instance()  # finds the installed launchers
    installed = presets.preset_names(CHOICE)
    if name not in installed:
        if name in EXTRAS:
            raise needs_extra(f"{CHOICE}={name}", EXTRAS[name])
        raise unknown("launcher", name, {*installed, *EXTRAS})
    overrides = [f"{CHOICE}={name}", f"hydra.sweep.dir={_quoted(str(folder / '.launcher'))}", *QUIET]
    overrides += [f"++{key}={_quoted(value)}" for key, value in options.items()]
    try:
        known = presets.loader().load_configuration(None, overrides[:1], RunMode.MULTIRUN).hydra.launcher
        for key in options:
            if key.split(".")[2] not in known:
                raise unknown("key", key, (OPTIONS + option for option in known if not option.startswith("_")))
        return presets.loader().load_configuration(None, overrides, RunMode.MULTIRUN, from_shell=False)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"Cannot set up the {name} launcher: {str(error).splitlines()[0]}") from error


def _quoted(value: Any) -> str:
    return QuotedString(text=value, quote=Quote.single).with_quotes() if isinstance(value, str) else as_typed(value)
