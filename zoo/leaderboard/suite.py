"""A suite: mixers, tasks, seeds and learning rates, from a YAML file and the command line."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError

from zoo.leaderboard.yaml_file import read_yaml
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import user_path

Settings = dict[str, Any]
TUNING_SEED = 1000
SET_BY_THE_SUITE = {"mixer": "mixers", "seed": "seeds", "trainer.lr": "lrs", "out": "out", "plugins": "plugins"}


def _listed(value: Any) -> Any:
    return [item for n, item in enumerate(value) if item not in value[:n]] if isinstance(value, list) else [value]


def _labelled(entries: Any) -> Any:
    """Names, mappings from labels to settings, or a list of both."""
    mappings = (entry if isinstance(entry, Mapping) else {str(entry): {}} for entry in _listed(entries))
    pairs = [(label, _flat(settings or {})) for mapping in mappings for label, settings in mapping.items()]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a label stands twice")
    return dict(pairs)


def _flat(settings: Any) -> Any:
    """A mapping stands for dotted keys, as in `zoo.train`."""
    if not isinstance(settings, Mapping):
        return settings
    flat: Settings = {}
    for key, value in settings.items():
        options = value if isinstance(value, Mapping) else {"name": value}
        flat |= {key if option == "name" else f"{key}.{option}": item for option, item in options.items()}
    return flat


Entries = Annotated[dict[str, Settings], BeforeValidator(_labelled), Field(min_length=1)]


class Suite(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    format: Literal[1] = 1
    name: str
    mixers: Entries
    tasks: Entries
    seeds: Annotated[list[int], BeforeValidator(_listed), Field(min_length=1)] = [0, 1, 2]
    lrs: Annotated[list[PositiveFloat], BeforeValidator(_listed), Field(min_length=1)] = [2e-3, 6e-3, 1.8e-2]
    settings: Annotated[Settings, BeforeValidator(_flat)] = {}  # for every run
    notes: Annotated[list[str], BeforeValidator(_listed)] = []  # shown with the results

    def settings_for(self, mixer: str, task: str) -> Settings:
        """The settings of a cell, where the mixer's own win. No run stops early, so all have the same budget."""
        own = {"mixer": mixer, **self.mixers[mixer]}
        return own | {"task": task} | self.settings | self.tasks[task] | own | {"trainer.target_accuracy": None}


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
    suite = _validated(_overridden(suite, overrides), "")
    _check_fair(suite)
    return suite


def _validated(fields: dict[str, Any], where: str) -> Suite:
    for key in fields:
        if key not in Suite.model_fields:
            raise unknown("suite key", key, Suite.model_fields)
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
        named = [label for label, settings in tasks.items() if section in (label, settings.get("task"))]
        if key in ("seeds", "lrs"):
            fields[key] = value
        elif section in ("model", "trainer") or key == "model" or named:
            for label in named or tasks:
                tasks[label][f"task.{option}" if named else key] = value
        elif key not in ("mixers", "add", "tasks"):
            keys = ["suite", "out", "mixers", "add", "tasks", "seeds", "lrs", "note", "list", "retime", "plugins"]
            by_task = [f"{label}.{option if section else 'OPTION'}" for label in tasks]
            raise unknown("key", key, [*keys, "model.OPTION", "trainer.OPTION", *by_task])
    for label in _labelled(overrides.get("tasks", [])):
        if label not in tasks:
            raise unknown("task of this suite", label, tasks)
    mixers = _labelled(overrides.get("mixers", suite.mixers)) | _labelled(overrides.get("add", []))
    fields["mixers"] = {label: suite.mixers.get(label, {}) for label in mixers}
    fields["tasks"] = {label: tasks[label] for label in _labelled(overrides.get("tasks", tasks))}
    return fields


def _check_fair(suite: Suite) -> None:
    for label, settings in suite.mixers.items():
        for key in settings:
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
        if settings.get("trainer.target_accuracy") is not None:
            raise InputError("A suite has no trainer.target_accuracy: every mixer takes the same number of steps.")
    if TUNING_SEED in suite.seeds:
        raise InputError(f"Seed {TUNING_SEED} is kept for choosing the learning rate. Score other seeds.")
