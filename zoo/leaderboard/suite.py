"""Read a suite's mixers, tasks, seeds and learning rates, from a YAML file and the command line."""

from collections.abc import Mapping
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from zoo.leaderboard.records import Budget
from zoo.leaderboard.yaml_file import read_yaml
from zoo.pretrained.hub import is_hub_name
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import user_path
from zoo.utils.words import as_typed

Settings = dict[str, Any]
TUNING_SEED = 1000
SET_BY_THE_SUITE = {"mixer": "mixers", "seed": "seeds", "trainer.lr": "lrs", "out": "out", "plugins": "plugins"}
COMMAND_KEYS = ("suite", "out", "plugins", "note", "list", "estimate", "retime")
REPLACED_KEYS = ("seeds", "lrs", "pretrained_lrs", "budget", "data", "skip")  # the command line's replace the file's
GRID_EXAMPLE = "grid: {mixer.state_size: [2, 8, 32]}"
NO_DEFAULT = "???"  # as in Hydra
DATA_FOLDER = "${data}"  # in a task's settings, it stands for the suite's `data`
SHAPING = ("mixer", "model")  # the sections that a row with its own `init` takes from there
# With a constant rate, an EMA over the last tenth of the run does the work of a cooldown.
CONVERGING = {"trainer.patience": 8, "trainer.keep": "best", "trainer.average_decay": 0.999}


def _listed(value: Any) -> Any:
    return [item for n, item in enumerate(value) if item not in value[:n]] if isinstance(value, list) else [value]


def _labelled(entries: Any) -> Any:
    """Return settings by label, from names, from mappings of labels to settings, or from a list of both."""
    mappings = (entry if isinstance(entry, Mapping) else {str(entry): {}} for entry in _listed(entries))
    pairs = [(label, _flat(settings or {})) for mapping in mappings for label, settings in mapping.items()]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a label stands twice")
    return dict(pairs)


def _flat(settings: Any) -> Any:
    """Flatten nested mappings into dotted keys, as `zoo.train` reads them."""
    if not isinstance(settings, Mapping):
        return settings
    flat: Settings = {}
    for key, value in settings.items():
        options = value if isinstance(value, Mapping) else {"name": value}
        flat |= {key if option == "name" else f"{key}.{option}": item for option, item in options.items()}
    return flat


Entries = Annotated[dict[str, Settings], BeforeValidator(_labelled), Field(min_length=1)]
Rates = Annotated[list[PositiveFloat], BeforeValidator(_listed), Field(min_length=1)]


class Suite(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    format: Literal[1] = 1
    name: str
    mixers: Entries
    tasks: Entries
    budget: Budget | None = None  # None keeps that of the folder, and a new one converges
    seeds: Annotated[list[int], BeforeValidator(_listed), Field(min_length=1)] = [0, 1, 2]
    lrs: Rates = [2e-3, 6e-3, 1.8e-2]
    pretrained_lrs: Rates | dict[str, Rates] | None = None  # for all tasks or by task; None is the rate of `zoo train`
    data: str | None = None  # the folder that `DATA_FOLDER` stands for
    metrics: dict[str, str] = {}  # to show and rank by, by task; by default the task's own
    settings: Annotated[Settings, BeforeValidator(_flat)] = {}  # for every run
    targets: dict[str, PositiveFloat] = {}  # to count steps to, by task; by default `trainer.target_accuracy`
    lengths: dict[str, Annotated[list[PositiveInt], BeforeValidator(_listed)]] = {}  # to test at, by task
    skip: dict[str, Annotated[list[str], BeforeValidator(_listed)]] | None = None  # mixers not to train, by task
    mean: bool = False  # whether the tables show each mixer's mean score over the tasks
    notes: Annotated[list[str], BeforeValidator(_listed)] = []  # shown with the results
    _families: dict[str, dict[str, str]] = {}

    def family_of(self, section: Literal["mixers", "tasks"], label: str) -> str:
        """Return the label of the entry whose grid gave this one, or else the label itself."""
        return self._families.get(section, {}).get(label, label)

    def expand_grids(self) -> None:
        """Replace each entry that has a `grid` by an entry for each combination of its values."""
        self.mixers, of_mixers = _expanded({label: _with_init(label, own) for label, own in self.mixers.items()})
        self.tasks, sources = _expanded(self.tasks, key="task")
        self._families = {"mixers": of_mixers, "tasks": sources}

        def by_new_label(values: dict[str, Any]) -> dict[str, Any]:
            return {label: values[own] for label, own in sources.items() if own in values}

        self.targets = by_new_label(self.targets)
        self.lengths = by_new_label(self.lengths)
        self.metrics = by_new_label(self.metrics)
        if isinstance(self.pretrained_lrs, dict):
            self.pretrained_lrs = by_new_label(self.pretrained_lrs)

    def fill_in_data(self) -> None:
        """Put the folder that `data` names into the tasks' settings."""
        for settings in self.tasks.values():
            for key, value in settings.items():
                if isinstance(value, str) and DATA_FOLDER in value:
                    if self.data is None:
                        raise InputError(f"The suite {self.name} needs data=DIR, the folder of its files.")
                    settings[key] = value.replace(DATA_FOLDER, self.data)

    def pretrained_lrs_for(self, task: str) -> list[float] | None:
        return self.pretrained_lrs.get(task) if isinstance(self.pretrained_lrs, dict) else self.pretrained_lrs

    def is_skipped(self, mixer: str, task: str) -> bool:
        return self.family_of("mixers", mixer) in (self.skip or {}).get(self.family_of("tasks", task), ())

    def settings_for(self, mixer: str, task: str) -> Settings:
        """Return the settings of a cell. The mixer's own settings override the task's and the suite's."""
        own, shared = self.mixers[mixer], {"task": task} | self.settings | self.tasks[task]
        if "init" in own:
            shared = {key: value for key, value in shared.items() if not _shapes_the_model(key)}
        else:
            own = {"mixer": mixer, **own}
        settings = own | shared | own
        if self.budget == "fixed":
            for key in ("trainer.target_accuracy", "trainer.patience"):
                if settings.get(key) is not None:
                    raise InputError(f"A fixed budget has no {key}: every mixer takes the same number of steps.")
            return settings | {"trainer.target_accuracy": None}
        if settings.get("trainer.schedule", "constant") != "constant" or settings.get("trainer.patience", 1) is None:
            raise InputError(
                "To converge, runs need a constant schedule and a patience. To train without them, add budget=fixed."
            )
        defaults = {key: value for key, value in CONVERGING.items() if key not in settings}
        return settings | {"trainer.schedule": "constant"} | defaults

    def missing_keys(self, task: str) -> list[str]:
        """Return the command-line keys without which a task cannot run, such as the path of its files."""
        return [key.replace("task", task, 1) for key, value in self.tasks[task].items() if value == NO_DEFAULT]


def _with_init(label: str, settings: Settings) -> Settings:
    """Read a label such as hf:NAME or runs/converted as the entry's `init`, unless the entry names its model."""
    is_location = is_hub_name(label) or "/" in label or "\\" in label
    return {"init": label} | settings if is_location and not {"mixer", "grid.init"} & set(settings) else settings


def _shapes_the_model(key: str) -> bool:
    return key.partition(".")[0] in SHAPING or key == "task.tokenizer"


def suite_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (resources.files("zoo.configs") / "suite").iterdir())


def load_suite(name: str, overrides: Mapping[str, Any]) -> Suite:
    """Read a shipped suite or a YAML file, and apply the command line's settings."""
    path = user_path(name)
    if path.suffix.lower() not in (".yaml", ".yml"):
        if name not in suite_names():
            raise InputError(f"{unknown('suite', name, suite_names())} Or name a .yaml file.")
        path = Path(str(resources.files("zoo.configs") / "suite" / f"{name}.yaml"))
    stored = read_yaml(path)
    if not isinstance(stored, dict):
        raise InputError(f"{path} must hold a mapping with mixers and tasks.")
    given = {key: value for key, value in stored.items() if value is not None}
    suite = _validated({"name": path.stem} | given, f"In {path}, ")
    for label, entry in (*suite.mixers.items(), *suite.tasks.items()):
        if twice := [key for key in entry if f"grid.{key}" in entry]:
            raise InputError(
                f"In {path}, {label} has {twice[0]} both in its grid and beside it. Remove one of the two."
            )
    suite = _validated(_overridden(suite, overrides), "")
    suite.expand_grids()
    suite.fill_in_data()
    _check_fair(suite)
    return suite


def _expanded(entries: dict[str, Settings], key: str = "mixer") -> tuple[dict[str, Settings], dict[str, str]]:
    """Return the entries without grids, and for each new label the one that it came from."""
    expanded, sources = {}, {}
    for label, settings in entries.items():
        grid = {name.removeprefix("grid."): values for name, values in settings.items() if name.startswith("grid.")}
        if "grid" in settings or not all(isinstance(values, list) and values for values in grid.values()):
            raise InputError(f"The grid of {label} must give each setting a list of values, as in {GRID_EXAMPLE}.")
        fixed = {name: value for name, value in settings.items() if not name.startswith("grid.")}
        grid = {name: _listed(values) for name, values in grid.items() if name not in fixed}  # the command line wins
        for values in product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            own = ", ".join([label, *(f"{name.rpartition('.')[2]}={as_typed(value)}" for name, value in point.items())])
            if own in expanded:
                raise InputError(f"The label {own} stands twice in the suite. Rename one of the two entries.")
            is_named_by_label = bool(grid) and not (key == "mixer" and "init" in fixed | point)
            expanded[own], sources[own] = ({key: label} if is_named_by_label else {}) | fixed | point, label
    return expanded, sources


def _validated(fields: dict[str, Any], where: str) -> Suite:
    for key in fields:
        if key not in Suite.model_fields:
            raise unknown("suite key", key, Suite.model_fields)
    if isinstance(count := fields.get("seeds"), int) and count > 0:
        several = as_typed(list(range(min(count, 20))))
        fix = f"For {count} seeds write seeds={several}, and for the single seed {count} write seeds=[{count}]."
        raise InputError(f"{where}seeds={count} is unclear. {fix}")
    try:
        return Suite(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{where}{'.'.join(map(str, problem['loc']))} is not right: {problem['msg']}.") from None


def _overridden(suite: Suite, overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = suite.model_dump()
    tasks = fields["tasks"]
    for key, value in overrides.items():
        section, _, option = key.rpartition(".")
        task, _, inner_section = section.rpartition(".")
        named = [label for label, settings in tasks.items() if section in (label, settings.get("task"))]
        if key in REPLACED_KEYS:
            fields[key] = value
        elif task in tasks and inner_section in ("model", "trainer"):
            tasks[task][f"{inner_section}.{option}"] = value
        elif section in ("model", "trainer") or key == "model" or named:
            for label in named or tasks:
                tasks[label][f"task.{option}" if named else key] = value
        elif key not in ("mixers", "add", "tasks"):
            keys = ["mixers", "add", "tasks", *REPLACED_KEYS, *COMMAND_KEYS]
            by_task = [f"{label}.{option if section else 'OPTION'}" for label in tasks]
            budgets = [f"{label}.trainer.max_steps" for label in tasks] + ["trainer.max_steps"]
            raise unknown("key", key, [*keys, "model.OPTION", "trainer.OPTION", *by_task, *budgets])
    with_rates = fields["pretrained_lrs"] if isinstance(fields["pretrained_lrs"], dict) else {}
    for label in (*_labelled(overrides.get("tasks", [])), *suite.targets, *suite.lengths, *suite.metrics, *with_rates):
        if label not in tasks:
            raise unknown("task of this suite", label, tasks)
    added = _labelled(overrides.get("add", []))
    mixers = _labelled(overrides.get("mixers", suite.mixers)) | added
    skips = _validated(suite.model_dump() | {"skip": fields["skip"]}, "").skip or {}
    for task, skipped in skips.items():
        if task not in tasks:
            raise unknown("task of this suite", task, tasks)
        if strays := [label for label in skipped if label not in suite.mixers | mixers]:
            raise unknown("mixer of this suite", strays[0], suite.mixers | mixers)
    if "skip" not in overrides:
        fields["skip"] = {task: [label for label in skipped if label not in added] for task, skipped in skips.items()}
    fields["mixers"] = {
        label: own or suite.mixers.get(label, {}) for label, own in mixers.items() if label != NO_DEFAULT
    }
    if mixers and not fields["mixers"]:
        raise InputError(f"The suite {suite.name} needs the models to compare, as in mixers=[hf:NAME,runs/converted].")
    fields["tasks"] = {label: tasks[label] for label in _labelled(overrides.get("tasks", tasks))}
    return fields


def _check_fair(suite: Suite) -> None:
    for label, settings in suite.mixers.items():
        for key in (key for key in settings if key != "init"):
            if "." not in key and key not in ("task", "model", "trainer", *SET_BY_THE_SUITE):
                raise InputError(f"The mixer {label} has the unknown key {key!r}. Did you mean 'mixer.{key}'?")
            if key.partition(".")[0] != "mixer" or key == "mixer.dim":
                raise InputError(f"The mixer {label} cannot set {key}: all mixers share the backbone and the budget.")
    if "task" in suite.settings:
        raise InputError("The settings for every run cannot name a task. Name it under tasks.")
    for settings in (suite.settings, *suite.tasks.values()):
        for key, instead in SET_BY_THE_SUITE.items():
            if key in settings:
                raise InputError(f"A suite sets {key} for each run. Use {instead}= instead.")
    if TUNING_SEED in suite.seeds:
        raise InputError(f"Seed {TUNING_SEED} is kept for choosing the learning rate. Score other seeds.")
