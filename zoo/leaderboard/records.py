"""The contents of `leaderboard.json`. A field that was never set is not written."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from zoo.settings.identity import identity
from zoo.sweeps.failures import Failure
from zoo.tasks.metrics import METRICS, Metric, primary_metric

FORMAT = 1


def _checked(config: dict[str, Any] | None) -> dict[str, Any] | None:
    try:
        if config is not None:
            identity(config)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from error
    return config


def _numbers(scores: Any) -> Any:
    """A score that is not a number is stored as null."""
    return {key: value for key, value in scores.items() if value is not None} if isinstance(scores, dict) else scores


Scores = Annotated[dict[str, int | float], BeforeValidator(_numbers)]
Config = Annotated[dict[str, Any] | None, AfterValidator(_checked)]  # as in the run's `config.yaml`
Curve = list[tuple[int, float]]  # the primary metric on validation, by step


class Averages(BaseModel):
    """Of ESS in one direction, per channel."""

    entropy: float | None
    ceiling: float | None
    tss: float | None
    utilisation: float | None
    spread: float | None = None  # of the entropy, over seeds


class Audit(BaseModel):
    forward: Averages | None = None
    backward: Averages | None = None
    methods: list[str] = []
    windowed: bool = False
    note: str | None = None  # why there is none


class Finished(BaseModel):
    """A run that took all its steps. A trial of a learning rate has no test score, which could only tempt."""

    job: str
    status: Literal["finished"]
    seconds: float
    hardware: str
    validation: Scores
    test: Scores | None = None
    params: int = 0
    curve: Curve = []
    ess: Audit = Audit()
    threads: int | None = None
    config: Config = None

    @property
    def metric(self) -> Metric:
        return primary_metric(self.validation)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = set() if self.job.endswith(", trial") and self.test is None else {"test", "params", "curve", "ess"}
        missing = sorted(needed - self.model_fields_set)
        if "loss" not in self.validation:
            missing.append("validation.loss")
        if self.test is not None and not missing:
            missing += [f"test.{key}" for key in (self.metric.name, "examples") if key not in self.test]
        if missing:
            raise ValueError(f"it lacks {missing[0]}")
        return self


class Failed(Failure):
    job: str
    config: Config = None


Record = Annotated[Finished | Failed, Field(discriminator="status")]


class Speed(BaseModel):
    """Of a training step, or why it could not be measured."""

    tokens_per_second: int | None = None
    peak_mib: float | None = None
    hardware: str | None = None
    status: str | None = None
    message: str | None = None


class Summary(BaseModel):
    """A cell, one mixer on one task, as the tables show it."""

    task: str
    mixer: str
    status: str  # "finished", "pending" or that of a failure
    message: str | None
    ranks: tuple[int, int] | None  # the best and the worst that the noise allows
    scores: list[float]  # one for each finished seed
    direction: str
    steps: int
    batch_size: int
    lr: float | None
    lr_at_edge: bool
    command: str | None
    seconds: int
    speed: Speed
    # The rest is set once there is a score.
    metric: str = "accuracy"
    mean: float = 0.0
    spread: float | None = None
    examples: int = 0
    guessing: float | None = None
    params: int | None = None
    params_matched: bool | None = None
    improving: bool | None = None
    ess: Audit = Audit()
    audit_note: str | None = None
    hardware: list[str] = []
    curve: Curve = []

    @property
    def primary(self) -> Metric:
        return METRICS[self.metric]


class About(BaseModel):
    name: str | None = None
    seeds: list[int] = []
    lrs: list[float] = []
    notes: list[str] = []
    note: str | None = None  # from `note=`. It stays until another is given


class Board(BaseModel):
    format: int
    suite: About
    cells: list[Summary]
    speeds: dict[str, dict[str, Speed]]  # by task, and by the name of the cell's config
    runs: dict[str, Record]  # by the name of the run's folder. They are all that a suite needs to continue

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def is_final(record: Record | None) -> bool:
    """Whether a run stays as it ended. Any other end may be the machine's fault, and is tried again next time."""
    return record is not None and record.status in ("finished", "diverged")
