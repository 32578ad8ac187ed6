"""Auditing trained runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

import ess
from ess.errors import AuditError
from zoo.analysis.audit.options import AuditOptions
from zoo.runs.data import Data
from zoo.runs.devices import start_accelerator
from zoo.runs.folder import RunFolder
from zoo.runs.memory_use import audit_model
from zoo.runs.model import build_model
from zoo.runs.run import open_run
from zoo.settings.schema import RunConfig, identity
from zoo.utils.errors import InputError
from zoo.utils.io import user_path


def audit_runs(
    runs: Sequence[str], options: AuditOptions, audit_options: Mapping[str, Any], run_settings: Mapping[str, Any]
) -> Iterator[ess.Report]:
    """Runs of one task all get validation inputs of the first among them."""
    opened = [open_run(run, run_settings) for run in runs]  # a bad name fails before any work
    folders = [RunFolder(user_path(run)) for run in runs]
    short_names = [folder.path.resolve().name for folder in folders]
    inputs_by_task: dict[str, Tensor] = {}
    for run, name, folder, (config, model) in zip(runs, short_names, folders, opened, strict=True):
        if (task := _task_key(config)) not in inputs_by_task:
            count = options.inputs or (8 if model.task.seq_len <= 256 else 4 if model.task.seq_len <= 1024 else 2)
            inputs_by_task[task] = Data(model.task, config.seed).examples("validation", count)[0]
        device = start_accelerator(config.trainer).device
        inputs = inputs_by_task[task].to(device)
        try:
            report = audit_model(model.to(device), inputs, **audit_options)
        except AuditError as error:
            raise InputError(f"{run}: {error}") from error
        report.name = name if short_names.count(name) == 1 else run
        report.facts = {"mixer": config.mixer_name, "task": config.task["name"]}
        if folder.is_finished() and "accuracy" in (validation := folder.read_result().validation):
            report.facts["accuracy"] = validation["accuracy"]
        if options.untrained or (options.untrained is None and model.task.seq_len <= 1024):
            report.untrained = audit_model(build_model(config, model.task).to(device), inputs, **audit_options)
        if task != _task_key(opened[0][0]):
            report.notes.append(f"Its task differs from that of {runs[0]}, so its inputs may differ too.")
        yield report
        model.cpu()


def _task_key(config: RunConfig) -> str:
    return repr([item for item in identity(config.to_dict()).items() if item[0].startswith(("task", "data"))])
