"""Do a worker's job, and record its result: train and audit one run, or time the mixers of one task."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ess.reporting.measurement import Metric
from ess.reporting.table import not_measured
from zoo.leaderboard.board import editing, rounded
from zoo.leaderboard.cells import Cell, Job, examples_at
from zoo.leaderboard.records import Failed, Finished, Record, Speed, last_finished
from zoo.runs.lengths import at_length
from zoo.runs.memory_use import audit_model, inputs_to_audit, total_ess
from zoo.runs.run import Run
from zoo.scoring.metrics import primary_metric
from zoo.settings.identity import differences
from zoo.settings.plugins import load_plugins
from zoo.sweeps.failures import classify
from zoo.training import api
from zoo.training.microbatch import check_backbone, choose_micro_batch_size
from zoo.training.step import Stepper
from zoo.training.stopping import ending, kept_row
from zoo.utils.errors import InputError
from zoo.utils.profiling import hardware, median_ms, peak_mib
from zoo.utils.system import keep_freed_memory

RUNS = "runs"
AUDITED: tuple[Metric, ...] = ("entropy", "ceiling", "tss", "utilisation")
TIMING_SECONDS = 60


def run_job(folder: Path, job: Job) -> None:
    keep_freed_memory()
    record: Record
    try:
        run = Run.create({"trainer.quiet": True} | job.settings, parent=folder / RUNS)
        if differences(job.config.to_dict(), run.config.to_dict()):  # otherwise one cell would mix two models
            fix = "Run the suite again. A task whose load is not decided by its seed needs a fingerprint method."
            raise InputError(f"Its plugin or its data changed while the suite ran. {fix}")
        record = _finished(job, run, _try_rate(job, run) if job.is_trial else _score(job, run))
    except Exception as error:
        record = failed(job, error)
    keep(folder, job, record)


def failed(job: Job, error: Exception) -> Failed:
    return Failed(job=job.title, config=job.config.to_dict(), **dict(classify(error)))


def keep(folder: Path, job: Job, record: Record) -> None:
    with editing(folder) as board:
        if not job.is_owed(board.runs):  # another process has got there meanwhile
            return
        if isinstance(record, Failed) and (earlier := last_finished(board.runs.get(job.name))):
            record.earlier = earlier
        board.runs[job.name] = record


def _try_rate(job: Job, run: Run) -> dict[str, Any]:
    api.train_until(run, job.steps)
    history = _history(job, run)
    baseline = run.baseline(run.held_out("validation", run.config.trainer.eval_examples))
    validation = kept_row(history, run.config.trainer)["validation"] | baseline
    return {"seconds": history[-1]["seconds"], "hardware": hardware(run.device.type), "validation": validation}


def _score(job: Job, run: Run) -> dict[str, Any]:
    result = api.fit(run, job.settings)
    fields = {
        name: getattr(result, name)
        for name in ("seconds", "hardware", "validation", "test", "params", "state_bytes", "threads")
    }
    if result.levelled_off and not result.reached_target:  # it stays stopped, even if an earlier rule stopped it
        fields["ending"] = "levelled off"
    fields["ess"] = _audit(run)
    for length in job.lengths:
        try:
            score = _score_at(run, length)
        except Exception as error:  # a trained run counts, even if a longer input is too much for it
            score, fields["length_note"] = None, f"at {length:,}, {classify(error)}"
        fields.setdefault("by_length", {})[length] = score
    return fields


def _finished(job: Job, run: Run, fields: dict[str, Any]) -> Finished:
    history, metric = _history(job, run), primary_metric(fields["validation"]).name
    fields = fields | {"curve": [[row["step"], row["validation"][metric]] for row in history]}
    if how := ending(history, run.config.trainer, fields["validation"], run.targets_per_example()):
        fields.setdefault("ending", how)
    return Finished(job=job.title, config=job.config.to_dict(), status="finished", **rounded(fields))


def _history(job: Job, run: Run) -> list[dict[str, Any]]:
    return [row for row in run.folder.read_metrics() if "validation" in row and row["step"] <= job.steps]


def _score_at(run: Run, length: int) -> float:
    other = at_length(run, length, examples=examples_at(length))
    scores = api.score_held_out(other, ["test"])["test"]
    return scores[primary_metric(scores).name]


def _audit(run: Run) -> dict[str, Any]:
    try:
        run.load_model()
        report = audit_model(run.model.to(run.device), run.examples(inputs_to_audit(run.model, least=2)))
    except Exception as error:  # a trained run counts, whatever a user's `realize` does
        return {"note": classify(error).message}
    if report.unmeasured:  # the other layers would pass for the model
        return {"note": " ".join(not_measured(report))}
    averages = {
        way: {m: None if report.jacobians else report.average(m, direction=way) for m in AUDITED}
        | {"total": total_ess(report, way)}
        for way in report.directions()
    }
    return averages | {"methods": sorted({row["method"] for row in report.summary()})}


def time_task(folder: Path, cells: Sequence[Cell], *, is_estimate: bool) -> None:
    """Time a step of each mixer, in turns. Times taken hours apart would mostly compare the machine's load."""
    keep_freed_memory()
    steps: dict[str, Callable[[], object]] = {}
    speeds: dict[str, Speed] = {}
    tokens: dict[str, float] = {}  # in a step
    with_data: dict[str | None, Run] = {}  # by `init`, whose tokenizer decides how the data is read
    for cell in cells:
        try:
            load_plugins(cell.settings.get("plugins"))
            if cell.init not in with_data:
                with_data[cell.init] = Run.create(cell.settings | {"seed": next(iter(cell.seeds), 0)})
            run = with_data[cell.init].with_config(cell.config)
            tokens[cell.config.name] = cell.config.trainer.batch_size * _mean_length(run)
            steps[cell.config.name], speeds[cell.config.name] = _step_and_memory(run)
        except Exception as error:
            speeds[cell.config.name] = Speed(**dict(classify(error)))
    try:
        for name, ms in median_ms(steps, rounds=25, seconds=TIMING_SECONDS).items():
            speeds[name].tokens_per_second = round(1000 * tokens[name] / ms)
            speeds[name].step_ms, speeds[name].is_estimate = ms, is_estimate
    except Exception as error:
        speeds |= {name: Speed(**dict(classify(error))) for name in steps}
    with editing(folder) as board:
        board.speeds[cells[0].task] = speeds


def _mean_length(run: Run) -> float:
    """Return the tokens of a training example, on average and without padding."""
    lengths = getattr(run.splits["train"], "lengths", None)
    return run.task.seq_len if lengths is None else float(lengths.double().mean())


def _step_and_memory(run: Run) -> tuple[Callable[[], object], Speed]:
    check_backbone(run)
    stepper = Stepper(run, choose_micro_batch_size(run))
    numbers = itertools.count()

    def step() -> None:
        stepper.advance(0, stepper.batches[next(numbers)])  # batches of records differ in length

    step()  # the first also makes the optimizer's state
    peak = peak_mib(step, run.device) if run.device.type in ("cpu", "cuda") else None
    return step, Speed(peak_mib=peak, hardware=hardware(run.device.type))
