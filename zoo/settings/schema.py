"""A run's resolved config: every option with its value."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.settings.options import Parameters, complete, convert, mixer_parameters, model_parameters, task_parameters
from zoo.tasks import TASKS, Task
from zoo.utils.errors import InputError
from zoo.utils.registry import parameters_of
from zoo.utils.seeding import global_seed

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    max_steps: PositiveInt = 2000
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 6e-3
    warmup_steps: NonNegativeInt = 100
    weight_decay: NonNegativeFloat = 0.05
    decay_penalty: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.98
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    eval_every: PositiveInt = 100
    eval_examples: PositiveInt | None = None
    ess_every: PositiveInt | None = None
    accumulate: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    compile: bool = False
    cuda_graph: bool = True
    tensorboard: bool = False
    quiet: bool = False


# These change how a run is carried out and not what it is, so they may differ when it resumes.
INCIDENTAL = ("ess_every", "accumulate", "device", "compile", "cuda_graph", "tensorboard", "quiet")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    seed: int
    mixers: list[dict[str, Any]]  # each with its "name"
    task: dict[str, Any]
    model: dict[str, Any]
    trainer: TrainerOptions
    plugins: list[dict[str, str]] = field(default_factory=list)  # "path" and "sha256"
    data: str | None = None  # the task's fingerprint
    teacher: str | None = None  # that of the weights which this run was distilled from

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunConfig":
        """Check every option, and give the absent ones their defaults."""
        return cls(
            seed=convert("seed", stored["seed"], int),
            mixers=[complete_named("mixer", spec) for spec in as_specs(stored["mixer"])],
            task=complete_named("task", stored["task"]),
            model=complete("model", model_parameters(), stored["model"]),
            trainer=TrainerOptions(**complete("trainer", parameters_of(TrainerOptions), stored["trainer"])),
            plugins=stored.get("plugins", []),
            data=stored.get("data"),
            teacher=stored.get("teacher"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values only, as `config.yaml` holds them."""
        sections = asdict(self)
        mixers = sections.pop("mixers")
        stored = {"format": FORMAT, "mixer": mixers[0] if len(mixers) == 1 else mixers, **sections}
        return json.loads(json.dumps(stored, default=str))

    @property
    def mixer_name(self) -> str:
        return "+".join(spec["name"] for spec in self.mixers)

    @property
    def users_mixers(self) -> list[dict[str, Any]]:
        return [spec for spec in self.mixers if not MIXERS.is_built_in(spec["name"])]

    @property
    def name(self) -> str:
        """Options at their defaults do not count, so the name survives a release that adds options."""
        stored = self.to_dict()
        stored["mixer"] = [_changed(spec, mixer_parameters(spec["name"])) for spec in as_specs(stored["mixer"])]
        stored["task"] = _changed(stored["task"], task_parameters(self.task["name"]))
        stored["model"] = _changed(stored["model"], model_parameters())
        stored["trainer"] = _changed(stored["trainer"], parameters_of(TrainerOptions))
        digest = hashlib.sha256(json.dumps(identity(stored), sort_keys=True).encode()).hexdigest()
        return f"{self.task['name']}-{self.mixer_name[:60]}-{digest[:8]}"

    def create_task(self) -> Task:
        return create_task(self.task, self.seed)


def _changed(options: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    defaults = json.loads(json.dumps({name: p.default for name, p in parameters.items()}, default=str))
    return {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}


def complete_named(section: str, spec: Mapping[str, Any]) -> dict[str, Any]:
    name, given = str(spec["name"]), {key: value for key, value in spec.items() if key != "name"}
    parameters = mixer_parameters(name) if section == "mixer" else task_parameters(name)
    options = complete(section, parameters, given)
    constructor = (MIXERS if section == "mixer" else TASKS)[name]
    if not constructor.__module__.startswith("zoo."):  # a user's subclass may set what it inherits by itself
        own = parameters_of(constructor, inherited=False)
        options = {option: value for option, value in options.items() if option in own or option in given}
    return {"name": name, **options}


def create_task(spec: Mapping[str, Any], seed: int) -> Task:
    name, options = spec["name"], {key: value for key, value in spec.items() if key != "name"}
    if abstract := sorted(getattr(TASKS[name], "__abstractmethods__", ())):
        raise InputError(f"The task {name} must define {', '.join(abstract)}.")
    try:
        with global_seed(seed, "task"):
            task = TASKS[name](**options)
    except ValueError as error:
        raise InputError(f"Task {name}: {error}") from error
    if not isinstance(task, Task) or not hasattr(task, "seq_len"):
        raise InputError(f"The task {name} must be a zoo.Task, and set seq_len in its constructor.")
    return task


def identity(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the result, by dotted key. Files count by their content, so they may move."""
    flat = {"seed": stored["seed"], "data": stored["data"], "plugins": sorted(p["sha256"] for p in stored["plugins"])}
    flat |= {"teacher": stored["teacher"]} if stored.get("teacher") else {}
    mixers = as_specs(stored["mixer"])
    sections = {"mixer" if len(mixers) == 1 else f"mixer[{n}]": spec for n, spec in enumerate(mixers)}
    for section, options in (sections | {name: stored[name] for name in ("task", "model", "trainer")}).items():
        flat |= {section if key == "name" else f"{section}.{key}": value for key, value in options.items()}
    flat["mixer"] = "+".join(spec["name"] for spec in mixers)
    ignored = [f"trainer.{name}" for name in INCIDENTAL] + (["task.path"] if stored["data"] else [])
    return {key: value for key, value in flat.items() if key not in ignored}


def differences(stored: Mapping[str, Any], wanted: RunConfig) -> list[str]:
    """In words. Options are compared only between the same mixers, task and plugins."""
    there, here = identity(stored), identity(wanted.to_dict())
    keys = ["mixer", "task", "plugins"]
    if all(there[key] == here[key] for key in keys):
        there = identity(RunConfig.from_dict(stored).to_dict())  # options newer than the run take their defaults
        keys = list(here | there)
    content = {
        "data": "the data files differ",
        "plugins": "the plugins' source differs",
        "teacher": "one was distilled from a teacher that the other was not",
    }
    return [
        content.get(key) or f"{key} is {there.get(key, 'not set')} there and {here.get(key, 'not set')} here"
        for key in keys
        if there.get(key) != here.get(key)
    ]
