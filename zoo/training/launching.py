"""Running jobs one after another, or through one of Hydra's launchers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from zoo.errors import InputError, unknown
from zoo.training import presets
from zoo.training.display import as_typed

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

CHOICE, OPTIONS = "hydra/launcher", "hydra.launcher."
EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}
SECONDS_BETWEEN_LOOKS = 3
# Hydra is only to launch: a run keeps its own config and log.
QUIET = ["hydra.output_subdir=null", "hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none"]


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
    ) -> list[Outcome]:
        """`look` is called whenever a job may have ended."""
        if self.config is None or not jobs:
            outcomes = []
            for job in jobs:
                outcomes.append(work(job))
                look()
            return outcomes

        def watch() -> None:
            while not ended.wait(SECONDS_BETWEEN_LOOKS):
                look()

        context = HydraContext(config_loader=presets.loader(), callbacks=Callbacks(self.config))
        launcher = Plugins.instance().instantiate_launcher(context, partial(_run_job, work, jobs), self.config)
        ended, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            returns = launcher.launch([[f"+job={number}"] for number in range(len(jobs))], initial_job_idx=0)
        finally:
            ended.set()
            watcher.join()
            look()
        return [returned.return_value for returned in returns]


def _run_job(work: Callable[[Job], Outcome], jobs: Sequence[Job], config: DictConfig) -> Outcome:
    return work(jobs[config.job])


def _compose(name: str, options: Mapping[str, Any], folder: Path) -> DictConfig:
    Plugins.instance()  # finds the installed launchers
    installed = presets.preset_names(CHOICE)
    if name not in installed:
        if name in EXTRAS:
            raise InputError(f"{CHOICE}={name} needs an extra: pip install 'mixer-zoo[{EXTRAS[name]}]'")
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
