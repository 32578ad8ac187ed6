"""Carry out `zoo distill`, which fits a run whose recurrences have a smaller state to a trained run."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import PositiveInt

from ess.reporting.measurement import peak_ess
from zoo.analysis.matching import MatchingStepper
from zoo.analysis.recurrences import audit_recurrences
from zoo.models.digest import weights_digest
from zoo.runs.folder import Result
from zoo.runs.run import RUN_KEYS, Run
from zoo.scoring.metrics import primary_metric
from zoo.settings.options import complete, convert
from zoo.settings.plugins import PathLike
from zoo.settings.schema import TrainerOptions
from zoo.training.api import fit
from zoo.training.distributed import refuse_several_processes
from zoo.utils.errors import InputError
from zoo.utils.formatting import plain_console
from zoo.utils.registry import check_options, parameters_of

BUDGET = {"max_steps": 600, "lr": 1e-2, "weight_decay": 0.0, "warmup_steps": 30}
INHERITED = ("batch_size", "eval_examples", "precision")
FOR_THE_TASK_LOSS = ("decay_penalty", "compile")


def distill(run: PathLike, /, *, state_size: int | None = None, out: PathLike | None = None, **settings: Any) -> Result:
    """Fit a student with a smaller state to a finished run, as `zoo distill` does. The run's ESS suggests the size.

    The other keys are `plugins`, `task.path` and the trainer's options, which a mapping `trainer` may hold.
    """
    refuse_several_processes("Distillation", "runs in one process")
    given = settings.pop("trainer", {})
    if not isinstance(given, Mapping):
        raise InputError("Distillation takes no trainer preset. Give options, as in trainer.max_steps=300.")
    settings |= {f"trainer.{option}": value for option, value in given.items()}
    options = {name: p for name, p in parameters_of(TrainerOptions).items() if name not in FOR_THE_TASK_LOSS}
    check_options("key", settings, ["state_size", "out", *RUN_KEYS, *(f"trainer.{name}" for name in options)])
    teacher = Run.open(run, {key: settings[key] for key in RUN_KEYS if key in settings})
    config = teacher.config
    if config.pretrained:
        raise InputError(
            f"{run} began as {config.pretrained.name}. For a smaller state, give zoo convert mixer.state_size."
        )
    if not teacher.folder.is_finished():
        raise InputError(f"{run} has not finished training. To resume it, run its zoo train command again.")
    asked = {key.removeprefix("trainer."): value for key, value in settings.items() if key.startswith("trainer.")}
    inherited = {name: getattr(config.trainer, name) for name in INHERITED}
    trainer = TrainerOptions(**complete("trainer", options, inherited | BUDGET | asked))

    if not teacher.has_its_data() and teacher.task.data_schema() is None:
        raise InputError(
            f"The task's data is not that of {run}, so the student could be tested on the teacher's training data."
        )
    teacher.check_splits_are_known()
    teacher.warn_of_other_data()
    say = plain_console(quiet=trainer.quiet).print
    size, recurrent, reason = _student_size(teacher, convert("state_size", state_size, PositiveInt | None))
    say(reason)
    student = replace(
        config,
        mixers=tuple(
            spec.with_options(state_size=size) if n in recurrent else spec for n, spec in enumerate(config.mixers)
        ),
        model=replace(config.model, parameters=None),  # the student keeps its teacher's MLPs
        trainer=trainer,
        data=teacher.data_digest(),
        teacher=weights_digest(teacher.model),
    )
    stepper = partial(MatchingStepper, teacher.model)
    result = fit(teacher.with_config(student, out), {"plugins": settings.get("plugins")}, stepper)
    metric = primary_metric(result.validation)
    before, after = (metric.show(one.validation[metric.name]) for one in (teacher.folder.read_result(), result))
    say(f"\nValidation {metric.name}: the teacher {before}, the student {after}.")
    return result


def _student_size(teacher: Run, asked: int | None) -> tuple[int, set[int], str]:
    """Return the student's state size, the places of the mixers that get it, and the reason for it."""
    config, layers = teacher.config, audit_recurrences(teacher, "Distillation")
    places = {int(re.findall(r"\d+", one.layer)[0]) % len(config.mixers) for one in layers}  # from "layer 3"
    if not (recurrent := {place for place in places if "state_size" in config.mixers[place]}):
        raise InputError(f"Distillation lowers a mixer's state_size, and {config.mixer_name} has no such option.")
    tss = min(round(one.max("tss")) for one in layers)
    highest = peak_ess(layers)
    size = asked or max(math.ceil(highest), 1)
    facts = f"The teacher has a state of {tss}, and an ESS of up to {highest:.1f}"
    if size >= tss:
        fix = (
            "The student's state_size must be smaller."
            if asked
            else "It has no state to spare. To try a smaller one anyway, add state_size=N."
        )
        raise InputError(f"{facts}. {fix}")
    return size, recurrent, f"{facts}. The student gets {size}" + ("." if asked else "; state_size= changes that.")
