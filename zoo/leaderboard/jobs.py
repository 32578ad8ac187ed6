"""What a worker does: train and audit one run, or time the mixers of one task. It records its own result."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ess.measurement import Metric
from zoo.leaderboard.board import editing
from zoo.leaderboard.cells import FINISHED, Cell, Job, Record
from zoo.memory import keep_freed_memory
from zoo.profiling import median_ms, peak_mib, processor_name
from zoo.training import api
from zoo.training.batches import Data
from zoo.training.devices import start_accelerator
from zoo.training.failures import BUSY, classify
from zoo.training.memory_use import audit_model, inputs_to_audit
from zoo.training.run_folder import Result, RunFolder
from zoo.training.settings import resolve
from zoo.training.sizing import check_backbone, examples_at_once
from zoo.training.stepping import Stepper

RUNS = "runs"
AUDITED: tuple[Metric, ...] = ("entropy", "ceiling", "tss", "utilisation")
TIMING_SECONDS = 60


def run_job(folder: Path, job: Job) -> None:
    keep_freed_memory()
    try:
        result = api.train(**{"trainer.quiet": True} | job.settings, out=folder / RUNS / job.name)
        record = _record(result, job)
    except Exception as error:
        record = classify(error)
    if record["status"] != BUSY:  # the process that holds the run will record it
        with editing(folder) as board:
            board["runs"][job.name] = {"job": job.title} | rounded(record)


def _record(result: Result, job: Job) -> Record:
    record = {"status": FINISHED, "seconds": result.seconds, "hardware": hardware(result.device)}
    record |= {"validation": result.validation}
    if job.is_trial:  # its test score is of no use, and could only tempt
        return record
    metric = "accuracy" if "accuracy" in result.test else "loss"
    curve = [
        [row["step"], row["validation"][metric]] for row in RunFolder(result.path).read_metrics() if "validation" in row
    ]
    record |= {"test": result.test, "params": result.params, "curve": curve, "ess": _audit(result, job)}
    return record | {"threads": torch.get_num_threads() if result.device == "cpu" else None}


def _audit(result: Result, job: Job) -> dict[str, Any]:
    try:
        config, model = api.open_run(result.path, {"plugins": job.settings.get("plugins")})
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
    found: dict[str, Any] = {cell.config.name: {} for cell in cells}
    data = None
    for cell in cells:
        with suppress(Exception):  # its runs show the cause
            config = resolve(cell.settings)
            accelerator = start_accelerator(config.trainer)
            check_backbone(config, accelerator.device)
            data = data or Data(config.create_task(), config.seed)
            stepper = Stepper(config, data, accelerator, examples_at_once(config, data.task, accelerator.device))
            stepper.take(0)  # the first step also makes the optimizer's state
            step, device = partial(stepper.take, 0), accelerator.device
            peak = peak_mib(step, device) if device.type in ("cpu", "cuda") else None
            found[cell.config.name] = {"peak_mib": peak, "hardware": hardware(device.type)}
            steps[cell.config.name] = step
    with suppress(Exception):
        for name, ms in median_ms(steps, rounds=25, seconds=TIMING_SECONDS).items():
            assert data is not None
            found[name]["tokens_per_second"] = round(1000 * cells[0].config.trainer.batch_size * data.task.seq_len / ms)
    with editing(folder) as board:
        board["speeds"][cells[0].task] = found


def hardware(device: str) -> str:
    threads = torch.get_num_threads()
    names = {"cpu": f"{processor_name()}, {threads} thread{'s' * (threads > 1)}"}
    name = torch.cuda.get_device_name() if device == "cuda" else names.get(device, device)
    return f"{name}, torch {torch.__version__.partition('+')[0]}"


def rounded(record: Record) -> Record:
    """Six figures keep the file small. What is not a number becomes null."""
    return json.loads(json.dumps(record), parse_float=lambda x: float(f"{float(x):.6g}"), parse_constant=lambda _: None)
