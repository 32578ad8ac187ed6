"""The jobs of a suite. A cell, one mixer on one task, tries each learning rate and then scores each seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from zoo.leaderboard.records import Finished, Record, is_final
from zoo.leaderboard.suite import TUNING_SEED, Settings, Suite
from zoo.mixers.registry import MIXERS
from zoo.runs.run import Run
from zoo.settings.identity import differences
from zoo.settings.plugins import load_plugins
from zoo.settings.schema import RunConfig
from zoo.tasks import TASKS
from zoo.tasks.metrics import merit
from zoo.utils.errors import InputError


@dataclass(frozen=True)
class Job:
    config: RunConfig
    name: str  # the config's, which is also that of the record
    title: str
    settings: Settings
    is_trial: bool  # of a learning rate

    def is_described_by(self, record: Record) -> bool:
        """Whether a record of this name is of this run. Those of release 0.1 have only their name to go by."""
        return record.config is None or not differences(record.config, self.config.to_dict())


@dataclass(frozen=True)
class Cell:
    mixer: str
    task: str
    settings: Settings
    config: RunConfig
    lrs: Sequence[float]
    seeds: Sequence[int]
    loaded: Mapping[int, str | None]  # the digest of the task's data, by seed

    def trials(self) -> list[Job]:
        """A job for each rate, on a seed of their own: the luck that picks a rate must not also be scored."""
        return [self._job(lr, TUNING_SEED) for lr in self.lrs if len(self.lrs) > 1]

    def chosen_lr(self, records: Mapping[str, Record]) -> float | None:
        """The rate that was best on validation. None until every trial has ended, or if none finished."""
        if len(self.lrs) == 1:
            return self.lrs[0]
        trials = dict(zip(self.lrs, (records.get(job.name) for job in self.trials()), strict=True))
        if not all(map(is_final, trials.values())):
            return None
        merits = {lr: merit(trial.validation) for lr, trial in trials.items() if isinstance(trial, Finished)}
        return max(merits, key=merits.__getitem__, default=None)

    def scored(self, records: Mapping[str, Record]) -> list[Job]:
        lr = self.chosen_lr(records)
        return [] if lr is None else [self._job(lr, seed) for seed in self.seeds]

    def possible_jobs(self) -> list[Job]:
        return [self._job(lr, seed) for lr in self.lrs for seed in self.seeds] + self.trials()

    def _job(self, lr: float, seed: int) -> Job:
        config = replace(
            self.config, seed=seed, loaded=self.loaded.get(seed), trainer=replace(self.config.trainer, lr=lr)
        )
        title = f"{self.task}, {self.mixer}, lr {lr:g}, " + ("trial" if seed == TUNING_SEED else f"seed {seed}")
        return Job(config, config.name, title, self.settings | {"trainer.lr": lr, "seed": seed}, seed == TUNING_SEED)


def cells_of(suite: Suite, plugins: Sequence[str]) -> list[Cell]:
    """The cells of a suite. Every config is checked here, before any work."""
    owners = _owners(plugins)
    cells = []
    digests: dict[str, str | None] = {}
    for task in suite.tasks:
        for mixer in suite.mixers:
            settings = suite.settings_for(mixer, task)
            mixers = settings["mixer"] if isinstance(settings["mixer"], list) else [settings["mixer"]]
            needed = [owners.get(("mixer", str(name))) for name in mixers]
            needed.append(owners.get(("task", str(settings["task"]))))
            # A plugin is part of a run's identity, so a run names only those that it uses.
            if own := [path for path in plugins if path in needed]:
                settings["plugins"] = own
            try:
                cells.append(_cell(mixer, task, settings, suite, digests))
            except InputError as error:
                raise InputError(f"{mixer} on {task}: {str(error).replace('task.path', f'{task}.path')}") from error
    return cells


def _cell(mixer: str, task: str, settings: Settings, suite: Suite, digests: dict[str, str | None]) -> Cell:
    def config_for(seed: int) -> RunConfig:
        return Run.create(settings | {"seed": seed}, digests=digests).config

    config = config_for(suite.seeds[0])
    seeds = [*suite.seeds, TUNING_SEED] if len(suite.lrs) > 1 else suite.seeds
    loaded = {seed: config_for(seed).loaded for seed in seeds} if config.loaded else {}
    return Cell(mixer, task, settings, replace(config, seed=0), suite.lrs, suite.seeds, loaded)


def _owners(plugins: Sequence[str]) -> dict[tuple[str, str], str]:
    """The file that registers each mixer and task. One that runs again replaces its own entries."""
    owners: dict[tuple[str, str], str] = {}
    for path in plugins:
        before = _registered()
        load_plugins(path)
        owners |= {key: path for key, constructor in _registered().items() if before.get(key) is not constructor}
    return owners


def _registered() -> dict[tuple[str, str], Any]:
    return {(registry.kind, name): registry[name] for registry in (MIXERS, TASKS) for name in registry.names()}
