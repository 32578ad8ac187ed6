"""Define the contents of `leaderboard.json`. A field that was never set is not written."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from zoo.scoring.metrics import SUITE_METRICS, Metric, primary_metric
from zoo.settings.identity import identity
from zoo.sweeps.failures import Failure
from zoo.training.stopping import Ending

FORMAT = 2  # format 1 had only fixed budgets, which is how a board without `budget` reads

Budget = Literal["converge", "fixed"]


def _checked(config: dict[str, Any] | None) -> dict[str, Any] | None:
    try:
        if config is not None:
            identity(config)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from error
    return config


def _numbers(scores: Any) -> Any:
    """Drop the scores that were stored as null because they were not finite."""
    return {key: value for key, value in scores.items() if value is not None} if isinstance(scores, dict) else scores


Scores = Annotated[dict[str, int | float], BeforeValidator(_numbers)]
Config = Annotated[dict[str, Any] | None, AfterValidator(_checked)]  # as in the run's `config.yaml`
Curve = list[tuple[int, float]]  # the primary metric on validation, by step


class Averages(BaseModel):
    """Averages holds the mean ESS per channel in one direction."""

    entropy: float | None
    ceiling: float | None
    tss: float | None
    utilisation: float | None
    total: float | None = None  # of the entropy, over all channels and layers
    spread: float | None = None  # of the entropy, over seeds


class Audit(BaseModel):
    forward: Averages | None = None
    backward: Averages | None = None
    methods: list[str] = []
    windowed: bool = False
    note: str | None = None  # why there is no audit


class Finished(BaseModel):
    """Finished records a run that took the steps asked of it, or stopped early.

    A trial of a learning rate has no test score, so that nobody is tempted to choose the rate by it.
    """

    job: str
    status: Literal["finished"]
    seconds: float
    hardware: str
    validation: Scores
    test: Scores | None = None
    params: int = 0
    state_bytes: int | None = None
    curve: Curve = []
    ending: Ending | None = None
    by_length: dict[int, float | None] = {}  # the primary metric on test data of other lengths; None if that failed
    length_note: str | None = None  # why a test at another length failed
    ess: Audit = Audit()
    threads: int | None = None
    config: Config = None

    @property
    def metric(self) -> Metric:
        return primary_metric(self.validation)

    @property
    def steps(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def has_stopped(self) -> bool:
        """Test whether the run has solved its task or levelled off, so that a higher cap would not extend it."""
        return self.ending in ("solved", "levelled off")

    def steps_to(self, target: float) -> int | None:
        merit = self.metric.merit
        return next((step for step, value in self.curve if merit(value) >= merit(target)), None)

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
    earlier: Finished | None = None  # the same run with fewer steps, if it was an extension that failed


Record = Annotated[Finished | Failed, Field(discriminator="status")]


class Speed(BaseModel):
    """A Speed holds the time and memory of a training step, or why it could not be measured."""

    tokens_per_second: int | None = None
    step_ms: float | None = None
    is_estimate: bool = False  # measured before training, and so again after it
    peak_mib: float | None = None
    hardware: str | None = None
    status: str | None = None
    message: str | None = None


class Summary(BaseModel):
    """A Summary holds a cell, one mixer on one task, as the tables show it."""

    task: str
    mixer: str
    status: str  # "finished", "pending", "skipped" or that of a failure
    message: str | None
    ranks: tuple[int, int] | None  # the best and the worst that the noise allows
    scores: list[float]  # one for each finished seed
    direction: str
    steps: int  # the cap, or the fixed budget
    converges: bool = False
    target: float | None = None  # the validation score to which steps are counted
    batch_size: int
    lr: float | None
    lr_at_edge: bool
    command: str | None
    seconds: int
    speed: Speed
    family: str | None = None  # the label of the entry whose grid gave this mixer
    task_family: str | None = None
    short_conv: str | None = None  # the taps of the block's, and of the mixer's own
    runs: list[str] | None = None  # the names of its scored runs
    init: str | None = None  # what this row alone starts from
    pretrained_lrs: list[float] | None = None  # the rates of a pretrained row, in place of the suite's `lrs`
    # The rest is set once there is a score.
    metric: str = "accuracy"
    validation_metric: str | None = None  # of the curve, the target and the other lengths; None is `metric`
    mean: float = 0.0
    spread: float | None = None
    examples: int = 0
    standard_error: float | None = None  # of one seed's accuracy, where an example has several answers
    validation_examples: int | None = None
    guessing: float | None = None
    params: int | None = None
    state_bytes: int | None = None
    params_matched: bool | None = None
    improving: bool | None = None
    is_solved: bool = False  # whether every seed was stopped by `trainer.target_accuracy`
    reached: int = 0  # the seeds that met the target
    steps_to_target: int | None = None  # their mean, if all did
    steps_taken: int | None = None  # the mean over seeds
    by_length: dict[int, float | None] = {}
    length_note: str | None = None
    at_guessing: int = 0  # the seeds that were still at guessing at the cap
    ess: Audit = Audit()
    audit_note: str | None = None
    hardware: list[str] = []
    curve: Curve = []

    @property
    def primary(self) -> Metric:
        return SUITE_METRICS[self.metric]

    @property
    def chosen_by(self) -> Metric:
        """Return the task's own metric, by which rates, stops and weights are chosen."""
        return SUITE_METRICS[self.validation_metric or self.metric]

    @property
    def sampling_variance(self) -> float:
        """Return the noise that the choice of test examples adds. Unless measured, an example counts as one answer."""
        if self.standard_error is None:
            return self.primary.sampling_variance(self.mean, self.examples)
        return self.standard_error**2

    def seconds_for(self, steps: int | None) -> float | None:
        """Return the seconds that `steps` take, at the speed measured when the mixers took turns."""
        return round(steps * self.speed.step_ms / 1000, 1) if steps and self.speed.step_ms else None


class About(BaseModel):
    name: str | None = None
    budget: Budget = "fixed"
    seeds: list[int] = []
    lrs: list[float] = []
    mean: bool = False
    notes: list[str] = []
    note: str | None = None  # from `note=`. It stays until another is given


class Board(BaseModel):
    format: int
    suite: About
    cells: list[Summary]
    speeds: dict[str, dict[str, Speed]]  # by task, and by the name of the cell's config
    runs: dict[str, Record]  # by the name of the run's folder. They are all that a suite needs to continue

    def speed_of(self, task: str, name: str) -> Speed:
        return self.speeds.get(task, {}).get(name, Speed())

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def last_finished(record: Record | None) -> Finished | None:
    return record.earlier if isinstance(record, Failed) else record
