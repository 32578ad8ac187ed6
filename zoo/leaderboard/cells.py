"""Plan the jobs of a suite. A cell, one mixer on one task, tries each learning rate and then scores each seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.leaderboard.records import Failed, Finished, Record, last_finished
from zoo.leaderboard.suite import TUNING_SEED, Settings, Suite
from zoo.leaderboard.tuning import Tuning, best_at_the_end, beyond, rounds_for, tune
from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.pretrained.hub import is_hub_name
from zoo.runs.hub_folder import open_folder
from zoo.runs.lengths import config_at_length
from zoo.runs.migration import differences
from zoo.runs.run import Run
from zoo.runs.sizes import short_conv_taps
from zoo.settings import presets
from zoo.settings.plugins import load_plugins
from zoo.settings.schema import DataDigest, RunConfig
from zoo.tasks import TASKS
from zoo.training.preflight import check_mixers_take_masks
from zoo.utils.errors import InputError

CAP_OVER_DEFAULT = 3  # where a suite gives no `trainer.max_steps`, over the task's own budget
TOKENS_PER_LENGTH, MIN_EXAMPLES_PER_LENGTH = 2**19, 8

Records = Mapping[str, Record]


def examples_at(length: int) -> int:
    """Return the largest number of examples for a test at another length."""
    return max(TOKENS_PER_LENGTH // length, MIN_EXAMPLES_PER_LENGTH)


@dataclass(frozen=True)
class Job:
    config: RunConfig
    name: str  # the config's, which is also that of the record
    title: str
    settings: Settings
    is_trial: bool  # of a learning rate
    steps: int  # how far to train
    lengths: Sequence[int]  # to test at, beside the task's own

    def is_described_by(self, record: Record) -> bool:
        """Test whether a record with this job's name also has this job's config and data."""
        return not differences(record.config, self.config.to_dict())

    def record_in(self, records: Records) -> Record | None:
        """Return the job's record if its run went far enough or diverged, and else None.

        A failure other than divergence may be the machine's fault, so it does not count.
        """
        record = records.get(self.name)
        if (finished := last_finished(record)) is not None:
            is_cut_short = bool(finished.curve) and not finished.has_stopped and finished.steps < self.steps
            if not is_cut_short and finished.by_length.keys() >= set(self.lengths):
                return finished
        return record if record is not None and record.status == "diverged" else None

    def failure_in(self, records: Records) -> Failed | None:
        record = self.record_in(records) or records.get(self.name)
        return record if isinstance(record, Failed) else None

    def is_owed(self, records: Records) -> bool:
        """Test whether the job has still to run.

        A failed test at another length is tried again, while the rest of the record counts.
        """
        record = self.record_in(records)
        return record is None or (isinstance(record, Finished) and None in map(record.by_length.get, self.lengths))


@dataclass(frozen=True)
class Cell:
    mixer: str
    task: str
    family: str  # the label of the suite's entry, which a grid makes several mixers of
    task_family: str
    settings: Settings
    config: RunConfig
    seq_len: int
    lrs: Sequence[float]
    seeds: Sequence[int]
    lengths: Sequence[int]
    target: float | None
    data: Mapping[int, DataDigest]  # by seed, where the task's data may depend on it
    init: str | None = None  # what this row alone starts from
    is_pretrained: bool = False
    metric: str | None = None  # to show and rank by, where the suite names one
    _jobs: dict[tuple[float, int], Job] = field(default_factory=dict, compare=False)  # a name takes long to hash

    @property
    def converges(self) -> bool:
        return self.config.trainer.patience is not None

    @property
    def is_skipped(self) -> bool:
        return not self.seeds

    @property
    def rounds(self) -> list[int]:
        """Return the steps at which learning rates are compared."""
        return rounds_for(self.config.trainer) if self.converges else [self.config.trainer.max_steps]

    def trials(self, records: Records) -> list[Job]:
        """Return the jobs that try learning rates, as far as the records so far decide them."""
        return [self._trial(lr, steps) for lr, steps in self.tuning(records).steps.items()]

    def chosen_lr(self, records: Records) -> float | None:
        return self.tuning(records).lr

    def tuning(self, records: Records) -> Tuning:
        def trial_at(lr: float, steps: int) -> Record | None:
            return self._trial(lr, steps).record_in(records)

        if self.is_skipped:
            return Tuning({}, None)
        if len(self.lrs) == 1:
            return Tuning({}, self.lrs[0])
        if self.converges:
            return tune(self.lrs, self.rounds, trial_at)
        return best_at_the_end(self.lrs, self.config.trainer.max_steps, trial_at)

    def scored(self, records: Records) -> list[Job]:
        lr = self.chosen_lr(records)
        return [] if lr is None else [self._job(lr, seed) for seed in self.seeds]

    def jobs(self, records: Records) -> list[Job]:
        return self.trials(records) + self.scored(records)

    def possible_jobs(self) -> list[Job]:
        lower, higher = beyond(self.lrs)
        seeds = [*self.seeds, TUNING_SEED] if len(self.lrs) > 1 else self.seeds
        return [self._job(lr, seed) for lr in (*lower, *self.lrs, *higher) for seed in seeds]

    def _trial(self, lr: float, steps: int) -> Job:
        """Return the job that tries a rate. It has its own seed, so that the luck that picks a rate is not scored."""
        return replace(self._job(lr, TUNING_SEED), steps=steps, lengths=())

    def _job(self, lr: float, seed: int) -> Job:
        if (lr, seed) not in self._jobs:
            trainer, is_trial = replace(self.config.trainer, lr=lr), seed == TUNING_SEED
            config = replace(self.config, seed=seed, data=self.data.get(seed, self.config.data), trainer=trainer)
            title = f"{self.task}, {self.mixer}, lr {lr:g}, " + ("trial" if is_trial else f"seed {seed}")
            settings = self.settings | {"trainer.lr": lr, "seed": seed}
            self._jobs[lr, seed] = Job(config, config.name, title, settings, is_trial, trainer.max_steps, self.lengths)
        return self._jobs[lr, seed]


def cells_of(suite: Suite, plugins: Sequence[str]) -> list[Cell]:
    """Return the cells of a suite. Every config is checked here, before any work."""
    owners = _owners(plugins)
    cells = []
    digests: dict[str, DataDigest] = {}
    for task in suite.tasks:
        for mixer in suite.mixers:
            settings = suite.settings_for(mixer, task)
            try:
                needed = [owners.get(("mixer", str(name))) for name in _mixer_names(settings)]
                needed.append(owners.get(("task", str(settings["task"]))))
                # A plugin is part of a run's identity, so a run names only those that it uses.
                if own := [path for path in plugins if path in needed]:
                    settings["plugins"] = own
                cells.append(_cell(mixer, task, settings, suite, digests))
            except InputError as error:
                raise InputError(f"{mixer} on {task}: {str(error).replace('task.path', f'{task}.path')}") from error
    return cells


def _mixer_names(settings: Settings) -> list[str]:
    """Name the mixers that a cell's settings ask for, or else those of the run that it starts from."""
    if "mixer" in settings:
        return [spec["name"] for spec in as_specs(settings["mixer"])]
    if not isinstance(init := settings["init"], str):
        raise InputError(f"init takes hf:NAME or the folder of one run, and not {init!r}.")
    return [] if is_hub_name(init) else [spec["name"] for spec in as_specs(open_folder(init).read_config()["mixer"])]


def _lacks_short_conv(config: RunConfig, settings: Settings) -> bool:
    """Test whether a user's row has no short convolution, and not by choice. That alone can decide a task."""
    is_chosen = any(key in settings for key in ("init", "model.short_conv", "mixer.short_conv"))
    return bool(config.users_mixers) and not is_chosen and short_conv_taps(config.to_dict()) == "none"


def _preset_taps(task: str) -> int:
    """Return the taps of the short convolution that the presets give to a mixer of ours that has none by design."""
    return presets.compose(mixer="attention", task=task)["mixer"]["short_conv"]


def _cell(mixer: str, task: str, settings: Settings, suite: Suite, digests: dict[str, DataDigest]) -> Cell:
    def run_for(seed: int) -> Run:
        return Run.create(settings | {"seed": seed}, digests=digests)

    run, lengths = run_for(suite.seeds[0]), suite.lengths.get(task, [])
    if _lacks_short_conv(run.config, settings):
        settings["model.short_conv"] = _preset_taps(settings["task"])
        run = run_for(suite.seeds[0])
    config = replace(run.config, seed=0)
    if suite.budget != "fixed" and "trainer.max_steps" not in settings:
        settings["trainer.max_steps"] = cap = CAP_OVER_DEFAULT * config.trainer.max_steps
        config = replace(config, trainer=replace(config.trainer, max_steps=cap))
    check_mixers_take_masks(run)
    for length in lengths:
        config_at_length(run, length)  # only to check it
    is_pretrained = run.base is not None and run.base.as_base().is_pretrained
    lrs = (suite.pretrained_lrs_for(task) or [config.trainer.lr]) if is_pretrained else suite.lrs
    seeds = [*suite.seeds, TUNING_SEED] if len(lrs) > 1 else suite.seeds
    data = {seed: run_for(seed).config.data for seed in seeds} if config.data.loaded else {}
    target = suite.targets.get(task, config.trainer.target_accuracy)
    if target is not None and target > 1 and run.objective.primary.is_share:
        raise InputError(f"A target for accuracy is from 0 to 1, not {target:g}.")
    labels = mixer, task, suite.family_of("mixers", mixer), suite.family_of("tasks", task)
    metric = suite.metrics.get(task)
    if metric is not None and metric not in (reported := [own.name for own in run.objective.ranking_metrics]):
        raise InputError(f"metrics names {metric}, and this task can be ranked by: {', '.join(reported)}.")
    return Cell(
        *labels,
        settings,
        config,
        run.task.seq_len,
        lrs,
        [] if suite.is_skipped(mixer, task) else suite.seeds,
        lengths,
        target,
        data,
        init=suite.mixers[mixer].get("init"),
        is_pretrained=is_pretrained,
        metric=metric,
    )


def _owners(plugins: Sequence[str]) -> dict[tuple[str, str], str]:
    """Return the plugin file that registers each mixer and task. A file that is loaded again replaces its entries."""
    owners: dict[tuple[str, str], str] = {}
    for path in plugins:
        before = _registered()
        load_plugins(path)
        owners |= {key: path for key, constructor in _registered().items() if before.get(key) is not constructor}
    return owners


def _registered() -> dict[tuple[str, str], Any]:
    return {(registry.kind, name): registry[name] for registry in (MIXERS, TASKS) for name in registry.names()}
