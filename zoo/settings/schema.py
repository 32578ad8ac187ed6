"""Define a run's resolved config, which holds every option with its value."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.pretrained.record import Pretrained
from zoo.settings.identity import name_digest
from zoo.settings.options import complete, convert, mixer_parameters, model_parameters, task_parameters
from zoo.settings.plugins import Plugin
from zoo.tasks import TASKS, Task
from zoo.utils.errors import InputError
from zoo.utils.registry import parameters_of
from zoo.utils.seeding import derive_seed, global_seed

FORMAT = 2  # of a run's folder


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """TrainerOptions configures the training loop. AdamW has the betas (0.9, 0.98).

    Args:
        max_steps: The number of optimizer steps.
        batch_size: Examples in a step, over all microbatches and processes.
        optimizer: `muon` trains the hidden matrices with Muon, which often learns sooner, and the rest with AdamW.
        lr: The peak learning rate.
        head_lr: The peak learning rate of the task's head. None uses `lr`.
        schedule: The learning rate after the warm-up: a `cosine` to 0 at `max_steps`, or `constant`. With `constant`,
            the same command with a higher `max_steps` extends the run.
        warmup_steps: Steps of linear warm-up. A cosine schedule caps them at a tenth of the run.
        weight_decay: The decay skips biases, norms, positions, implicit filters, and Mamba's `A_log` and `D`.
        decay_penalty: The weight of `‖A − I‖` in the loss, for recurrences. Reported losses leave it out.
        clip_norm: The largest gradient norm, or None.
        average_decay: The decay of the EMA of the weights, which is validated, tested and saved. 0 turns it off.
        precision: Mixed precision. `auto` is `bf16` on a GPU that has it, or for a pretrained transformer on a CPU that
            has it, and else `fp32`.
        target_accuracy: Stop when validation accuracy reaches this, from 0 to 1. None sets no target.
        patience: Stop early when the validation score levels off, after at least this many validations, and more if
            they are noisy. It has levelled off when ten times this many further validations could not gain a point of
            accuracy (less above 90%), 2% of an error, or more than the noise. A run that is still at guessing goes on.
        eval_every: Steps between validations.
        eval_examples: A cap on the validation and test examples.
        keep: The weights that are tested and saved: the `last`, or those that were `best` on validation.
        ess_every: Steps between brief audits of the effective state-size (ESS).
        accumulate: Gradient accumulation: the number of microbatches in a batch. None picks microbatches that fit.
        device: The device to run on. `auto` takes the best that is present.
        compile: Use `torch.compile`. On a CPU that needs a C++ compiler.
        cuda_graph: On a GPU, replay the step as one CUDA graph.
        workers: DataLoader processes that prepare batches ahead. The batches are the same with any number.
        trackers: Names of accelerate's experiment trackers, such as `wandb`, `mlflow` and `tensorboard`.
        tensorboard: Short for adding `tensorboard` to `trackers`.
        quiet: Print nothing.
    """

    max_steps: PositiveInt = 2000
    batch_size: PositiveInt = 32
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: PositiveFloat = 6e-3
    head_lr: PositiveFloat | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup_steps: NonNegativeInt = 100
    weight_decay: NonNegativeFloat = 0.05
    decay_penalty: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.98
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    patience: PositiveInt | None = None
    eval_every: PositiveInt = 100
    eval_examples: PositiveInt | None = None
    keep: Literal["last", "best"] = "last"
    ess_every: PositiveInt | None = None
    accumulate: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    compile: bool = False
    cuda_graph: bool = True
    workers: NonNegativeInt = 0
    trackers: tuple[str, ...] = ()
    tensorboard: bool = False
    quiet: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """ModelOptions adds one option to those of `Backbone` and `Block`, which hold their own defaults and meanings.

    Args:
        parameters: Set `mlp_ratio` so that the whole model has this many parameters, whatever its mixer.
    """

    dim: int
    depth: int | None
    mlp: str
    mlp_ratio: float
    mlp_blocks: int
    mlp_activation: str
    norm: str
    short_conv: int
    dropout: float
    drop_path: float
    parameters: int | None

    def for_backbone(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "parameters"}


@dataclass(frozen=True, eq=False)
class Spec(Mapping[str, Any]):
    """A Spec is a registered mixer or task, with options that have been checked against its constructor.

    As a mapping it has `name` and the options, which is what `Backbone` takes.
    """

    name: str
    options: Mapping[str, Any]

    @classmethod
    def checked(cls, section: Literal["mixer", "task"], given: Mapping[str, Any]) -> "Spec":
        """Convert the options to their annotated types, and give the absent ones their defaults."""
        name, given = str(given["name"]), {key: value for key, value in given.items() if key != "name"}
        parameters = mixer_parameters(name) if section == "mixer" else task_parameters(name)
        options = complete(section, parameters, given)
        constructor = (MIXERS if section == "mixer" else TASKS)[name]
        if not constructor.__module__.startswith("zoo."):  # a user's subclass may set what it inherits by itself
            own = parameters_of(constructor, inherited=False)
            options = {option: value for option, value in options.items() if option in own or option in given}
        return cls(name, options)

    def with_options(self, **changes: Any) -> "Spec":
        return Spec(self.name, {**self.options, **changes})

    def __getitem__(self, key: str) -> Any:
        return self.name if key == "name" else self.options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(["name", *self.options])

    def __len__(self) -> int:
        return 1 + len(self.options)


class DataDigest(NamedTuple):
    """A DataDigest holds the hashes that identify a run's data."""

    files: str | None = None  # the task's fingerprint
    loaded: str | None = None  # a hash of the loaded data, for a user's task without a fingerprint


class Init(NamedTuple):
    """An Init identifies the run that another run starts from."""

    path: str
    sha256: str  # of its weights


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    seed: int
    mixers: tuple[Spec, ...]
    task: Spec
    model: ModelOptions
    trainer: TrainerOptions
    plugins: tuple[Plugin, ...] = ()
    data: DataDigest = DataDigest()  # noqa: RUF009 (it is immutable)
    teacher: str | None = None  # a hash of the weights that this run was distilled from
    init: Init | None = None
    pretrained: Pretrained | None = None  # the transformer that is the backbone, in place of our blocks

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunConfig":
        """Check every option, and give the absent ones their defaults."""
        return cls(
            seed=convert("seed", stored["seed"], int),
            mixers=tuple(Spec.checked("mixer", spec) for spec in as_specs(stored["mixer"])),
            task=Spec.checked("task", stored["task"]),
            model=ModelOptions(**complete("model", model_parameters(), stored["model"])),
            trainer=TrainerOptions(**complete("trainer", parameters_of(TrainerOptions), stored["trainer"])),
            plugins=tuple(Plugin(**plugin) for plugin in stored.get("plugins", ())),
            data=DataDigest(stored.get("data"), stored.get("loaded")),
            teacher=stored.get("teacher"),
            init=Init(**stored["init"]) if stored.get("init") else None,
            pretrained=Pretrained(**stored["pretrained"]) if stored.get("pretrained") else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, as `config.yaml` holds them."""
        stored = {
            "format": FORMAT,
            "mixer": dict(self.mixers[0]) if len(self.mixers) == 1 else list(map(dict, self.mixers)),
            "seed": self.seed,
            "task": dict(self.task),
            "model": asdict(self.model),
            "trainer": asdict(self.trainer),
            "plugins": [plugin._asdict() for plugin in self.plugins],
            "data": self.data.files,
            "loaded": self.data.loaded,
            "teacher": self.teacher,
            "init": self.init and self.init._asdict(),
        } | ({"pretrained": self.pretrained._asdict()} if self.pretrained else {})
        return json.loads(json.dumps(stored, default=str))

    @property
    def mixer_name(self) -> str:
        return "+".join(spec.name for spec in self.mixers)

    @property
    def users_mixers(self) -> list[Spec]:
        return [spec for spec in self.mixers if not MIXERS.is_built_in(spec.name)]

    @property
    def name(self) -> str:
        """Return a label for the run, which is also the default name of its folder."""
        return f"{self.task.name}-{self.mixer_name[:60]}-{name_digest(self.to_dict())}"

    @property
    def batch_seed(self) -> int:
        """Return the seed of the batches. A run that starts from another gets a new seed, so as not to repeat them."""
        return self.seed if self.init is None else derive_seed(self.seed, self.init.sha256)

    def create_task(self) -> Task:
        return create_task(self.task, self.seed)


def create_task(spec: Spec, seed: int) -> Task:
    if abstract := sorted(getattr(TASKS[spec.name], "__abstractmethods__", ())):
        raise InputError(f"The task {spec.name} must define {', '.join(abstract)}.")
    try:
        with global_seed(seed, "task"):
            task = TASKS[spec.name](**spec.options)
    except ValueError as error:
        raise InputError(f"Task {spec.name}: {error}") from error
    if not isinstance(task, Task) or not hasattr(task, "seq_len"):
        raise InputError(f"The task {spec.name} must be a zoo.Task, and set seq_len in its constructor.")
    return task
