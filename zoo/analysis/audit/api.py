"""Carry out `zoo audit`."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import ess
from ess.reporting.report import to_json
from zoo.analysis.audit.inputs import MODALITIES, read_source
from zoo.analysis.audit.options import AuditOptions, sort_settings
from zoo.analysis.audit.pretrained import audit_pretrained
from zoo.analysis.audit.runs import audit_runs
from zoo.pretrained.hub import PREFIX
from zoo.utils.errors import InputError
from zoo.utils.io import user_path, write_atomically
from zoo.utils.words import as_words

DATA, PAGE = "ess.json", "ess.html"


def audit(
    names: Sequence[str], settings: Mapping[str, Any], show: Callable[[ess.Report], None]
) -> tuple[list[ess.Report], Path]:
    """Audit runs and pretrained models, and write their data and their page. Return the reports and the folder."""
    from ess.reporting.page import render

    options, audit_options, run_settings = sort_settings(settings)
    runs = [name for name in dict.fromkeys(names) if not name.startswith(PREFIX)]
    models = [name.removeprefix(PREFIX) for name in dict.fromkeys(names) if name.startswith(PREFIX)]
    for key in (*MODALITIES, "tokens"):
        if key in settings and not models:
            raise InputError(f"{key}= is for a pretrained model, named as {PREFIX}NAME. A run has its own task.")
    sources = [read_source(PREFIX + models[0], options)] if models else []
    if options.out and any(path.is_file() for path in (options.out, *options.out.parents)):
        raise InputError(f"out={options.out} must be a folder, which gets {DATA} and {PAGE}.")
    out = options.out or _default_folder(runs, models, options)
    device = run_settings.get("trainer.device", "auto")
    reports = []
    audits = chain(
        audit_runs(runs, options, audit_options, run_settings),
        (audit_pretrained(name, sources[0], options, audit_options, device) for name in models),
    )
    for subject, report in zip([*runs, *(PREFIX + name for name in models)], audits, strict=True):
        left_out = ("out", *(() if subject.startswith(PREFIX) else (*MODALITIES, "tokens")))
        report.facts["command"] = [subject, *as_words({k: v for k, v in settings.items() if k not in left_out})]
        show(report)
        reports.append(report)
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / DATA, to_json(reports))
    write_atomically(out / PAGE, render(reports))
    return reports, out


def _default_folder(runs: list[str], models: list[str], options: AuditOptions) -> Path:
    if len(runs) == 1 and not models:
        return user_path(runs[0])
    subjects = [*(user_path(run).resolve() for run in runs), *map(Path, models)]
    digest = hashlib.sha256(repr((subjects, options.text or options.image or options.audio)).encode()).hexdigest()[:8]
    return Path("audits", re.sub(r"[^\w.+-]", "_", f"{subjects[0].name[:40]}-{digest}"))
