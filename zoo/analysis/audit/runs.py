"""Auditing trained runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ess
from ess.errors import AuditError
from zoo.analysis.audit.options import AuditOptions
from zoo.data.batch import Batch
from zoo.runs.memory_use import audit_model
from zoo.runs.model import build_model
from zoo.runs.run import Run
from zoo.scoring.metrics import is_above_guessing
from zoo.settings.identity import identity
from zoo.settings.schema import RunConfig
from zoo.utils.errors import InputError


def audit_runs(
    paths: Sequence[str], options: AuditOptions, audit_options: Mapping[str, Any], run_settings: Mapping[str, Any]
) -> Iterator[ess.Report]:
    """Audit each run. Runs of one task all get validation inputs of the first among them."""
    runs = [Run.open(path, run_settings) for path in paths]  # a bad name fails before any work
    short_names = [run.folder.path.resolve().name for run in runs]
    batches: dict[str, Batch] = {}
    for path, name, run in zip(paths, short_names, runs, strict=True):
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
        if run.folder.is_finished() and run.objective.primary.is_share:
            metric = run.objective.primary.name
            scores = run.folder.read_result().validation
            report.facts |= {
                metric: scores[metric],
                "is_above_guessing": is_above_guessing(scores, run.targets_per_example()),
            }
        if options.untrained or (options.untrained is None and length <= 1024):
            untrained = build_model(run.config, run.task).to(run.device)
            report.untrained = audit_model(untrained, batches[task], **audit_options)
        if task != _task_key(runs[0].config):
            report.notes.append(f"Its task differs from that of {paths[0]}, so its inputs may differ too.")
        yield report
        run.model.cpu()


def _default_inputs(length: int) -> int:
    if length <= 256:
        return 16
    return 8 if length <= 1024 else 4


def _task_key(config: RunConfig) -> str:
    return repr([item for item in identity(config.to_dict()).items() if item[0].startswith(("task", "data", "loaded"))])
