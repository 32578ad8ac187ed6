"""Audit trained runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import ess
from ess.errors import AuditError
from zoo.analysis.audit.options import AuditOptions
from zoo.data.batch import Batch
from zoo.mixers.penalty import DecayPenalty
from zoo.runs.memory_use import audit_model
from zoo.runs.model import build_model
from zoo.runs.run import Run
from zoo.scoring.metrics import is_above_guessing
from zoo.settings.identity import identity
from zoo.settings.naming import names_by_settings
from zoo.settings.options import mixer_parameters
from zoo.settings.schema import RunConfig
from zoo.utils.errors import InputError

STATE_OPTIONS = ("state_size", "window")


def audit_runs(
    paths: Sequence[str], options: AuditOptions, audit_options: Mapping[str, Any], run_settings: Mapping[str, Any]
) -> Iterator[ess.Report]:
    """Audit each run. Runs of one task all get validation inputs of the first among them."""
    runs = [Run.open(path, run_settings) for path in paths]  # a bad name fails before any work
    short_names = [run.folder.path.resolve().name for run in runs]
    batches: dict[str, Batch] = {}
    for path, name, label, run in zip(paths, short_names, _labels(runs), runs, strict=True):
        task, length = _task_key(run.config), run.task.seq_len
        if task not in batches:
            run.warn_of_other_data()
            batches[task] = run.examples(options.inputs or _default_inputs(length))
        try:
            report = audit_model(run.model.to(run.device), batches[task], **audit_options)
        except AuditError as error:
            raise InputError(f"{path}: {error}") from error
        report.name = name if short_names.count(name) == 1 else path
        report.facts = {"run": path, "mixer": run.config.mixer_name, "task": run.config.task.name}
        report.facts |= {"label": label or report.name, "state_options": _state_options(run)}
        if any(report.reading(one) == "collapsed" for one in report.measurements):
            report.facts["can_penalise"] = _can_penalise(run, batches[task])
        if run.folder.is_finished() and run.objective.primary.is_share:
            metric = run.objective.primary.name
            scores = run.folder.read_result().validation
            report.facts |= {
                metric: scores[metric],
                "is_above_guessing": is_above_guessing(scores, run.targets_per_example()),
            }
        is_cheap = length <= 1024 and not report.jacobians and not run.config.pretrained
        if options.untrained or (options.untrained is None and is_cheap):
            untrained = build_model(run.config, run.task).to(run.device)
            report.untrained = audit_model(untrained, batches[task], **audit_options)
        if task != _task_key(runs[0].config):
            report.notes.append(f"Its task differs from that of {paths[0]}, so its inputs may differ too.")
        yield report
        run.model.cpu()


def _labels(runs: Sequence[Run]) -> list[str | None]:
    """Name each run by the settings in which it differs. A run that no setting tells apart gets None."""
    names = names_by_settings([run.config.to_dict() for run in runs])
    return [name if len(runs) > 1 and names.count(name) == 1 else None for name in names]


def _state_options(run: Run) -> dict[str, str]:
    """Return the setting that sizes each layer's state, for the layers whose mixer has one."""
    config, settings = run.config, {}
    for n in run.model.backbone.mixers():
        name = config.mixers[n % len(config.mixers)].name
        prefix = "mixer" if len(config.mixers) == 1 else f"mixer.{name}"
        if option := next((option for option in STATE_OPTIONS if option in mixer_parameters(name)), None):
            settings[f"layer {n}"] = f"{prefix}.{option}"
    return settings


def _can_penalise(run: Run, batch: Batch) -> bool:
    """Test whether the run has a learned decay, and was trained without a penalty on it."""
    inputs, _, mask = batch.to(run.device)
    with DecayPenalty(run.model) as penalty, torch.enable_grad():
        run.model.features(inputs[:1], None if mask is None else mask[:1])
        try:
            penalty()
        except InputError:
            return False
    return not run.config.trainer.decay_penalty and not run.config.pretrained


def _default_inputs(length: int) -> int:
    if length <= 256:
        return 16
    return 8 if length <= 1024 else 4


def _task_key(config: RunConfig) -> str:
    return repr([item for item in identity(config.to_dict()).items() if item[0].startswith(("task", "data", "loaded"))])
