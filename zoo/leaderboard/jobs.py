"""What a worker does: train and audit one run, or time the mixers of one task. It records its own result."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ess.reporting.measurement import Metric
from zoo.leaderboard.board import editing
from zoo.leaderboard.cells import FINISHED, Cell, Job, Record, is_final
from zoo.runs.data import Data
from zoo.runs.devices import start_accelerator
from zoo.runs.folder import Result, RunFolder
from zoo.runs.memory_use import audit_model, inputs_to_audit
from zoo.runs.run import open_run
from zoo.settings.resolve import resolve
from zoo.settings.schema import RunConfig
from zoo.sweeps.failures import classify
from zoo.training import api
from zoo.training.microbatch import check_backbone, choose_micro_batch_size
from zoo.training.step import Stepper
from zoo.utils.errors import InputError
from zoo.utils.profiling import hardware, median_ms, peak_mib
from zoo.utils.system import keep_freed_memory

RUNS = "runs"
AUDITED: tuple[Metric, ...] = ("entropy", "ceiling", "tss", "utilisation")
TIMING_SECONDS = 60


def run_job(folder: Path, job: Job) -> None:
    keep_freed_memory()
    try:
        config = resolve({"trainer.quiet": True} | job.settings)
        if config.name != job.name:  # or one cell would mix two models
            raise InputError("Its plugin or its data changed while the suite ran. Run the suite again.")
        record = _record(api.fit(config, folder / RUNS / job.name, job.settings), job)
    except Exception as error:
        record = classify(error)
    keep(folder, job, record)


def keep(folder: Path, job: Job, record: Record) -> None:
    with editing(folder) as board:
        if not is_final(board["runs"].get(job.name)):  # by another process, meanwhile
            board["runs"][job.name] = {"job": job.title} | rounded(record)


def _record(result: Result, job: Job) -> Record:
    record = {"status": FINISHED, "seconds": result.seconds, "hardware": result.hardware}
    record |= {"validation": result.validation}
    if job.is_trial:  # its test score is of no use, and could only tempt
        return record
    metric = "accuracy" if "accuracy" in result.test else "loss"
    curve = [
        [row["step"], row["validation"][metric]] for row in RunFolder(result.path).read_metrics() if "validation" in row
    ]
    record |= {"test": result.test, "params": result.params, "curve": curve, "ess": _audit(result, job)}
    return record | {"threads": result.threads}


def _audit(result: Result, job: Job) -> dict[str, Any]:
    try:
        config, model = open_run(result.path, {"plugins": job.settings.get("plugins")})
        inputs = Data(model.task, config.seed).examples("validation", inputs_to_audit(model, least=2))[0]
        report = audit_model(model.to(result.device), inputs.to(result.device))
    except Exception as error:  # a trained run counts, whatever a user's `realize` does
        return {"note": classify(error)["message"]}
    averages = {way: {m: report.average(m, direction=way) for m in AUDITED} for way in report.directions()}
    return averages | {"methods": sorted({one.method for one in report.measurements})}


def time_task(folder: Path, cells: Sequence[Cell]) -> None:
    """The mixers take turns in one process. Times from runs hours apart would compare the machine's moods."""
    keep_freed_memory()
    steps: dict[str, Callable[[], object]] = {}
    found: dict[str, Any] = {}
    data = Data(resolve(cells[0].settings).create_task(), cells[0].config.seed)
    for cell in cells:
        try:
            steps[cell.config.name], found[cell.config.name] = _step_and_memory(resolve(cell.settings), data)
        except Exception as error:
            found[cell.config.name] = classify(error)
    try:
        for name, ms in median_ms(steps, rounds=25, seconds=TIMING_SECONDS).items():
            found[name]["tokens_per_second"] = round(1000 * cells[0].config.trainer.batch_size * data.task.seq_len / ms)
    except Exception as error:
        found |= {name: classify(error) for name in steps}
    with editing(folder) as board:
        board["speeds"][cells[0].task] = found


def _step_and_memory(config: RunConfig, data: Data) -> tuple[Callable[[], object], dict[str, Any]]:
    accelerator = start_accelerator(config.trainer)
    device = accelerator.device
    check_backbone(config, device)
    step = partial(Stepper(config, data, accelerator, choose_micro_batch_size(config, data.task, device)).advance, 0)
    step()  # the first also makes the optimizer's state
    peak = peak_mib(step, device) if device.type in ("cpu", "cuda") else None
    return step, {"peak_mib": peak, "hardware": hardware(device.type)}


def rounded(record: Record) -> Record:
    """Six figures keep the file small. What is not a number becomes null."""
    return json.loads(json.dumps(record), parse_float=lambda x: float(f"{float(x):.6g}"), parse_constant=lambda _: None)
