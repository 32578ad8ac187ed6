"""Run the training loop, which every mixer and task shares.

Batches, dropout and the learning rate are functions of the seed and the step. So the weights, their
EMA, the optimizer and `Progress` are all that a checkpoint needs for an exact resume.
"""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from zoo.data.loader import in_order
from zoo.ops.dispatch import auto
from zoo.runs.folder import Result
from zoo.runs.memory_use import brief_audit
from zoo.runs.model import count_parameters
from zoo.runs.sizes import state_bytes
from zoo.scoring.objectives import MetricSums
from zoo.training.distributed import all_reduce_sum
from zoo.training.evaluate import evaluate
from zoo.training.interrupts import deferred_interrupts
from zoo.training.logging import Display
from zoo.training.optimizer import learning_rate, load_optimizer
from zoo.training.step import Stepper
from zoo.training.stopping import has_levelled_off, has_reached_target, kept_row
from zoo.training.trackers import open_trackers
from zoo.utils.errors import InputError
from zoo.utils.profiling import hardware

CHECKPOINT_SECONDS = 10
CHECKPOINT_SHARE_OF_TIME = 1 / 50
SECONDS_BETWEEN_READS = 0.25  # of the metrics on an accelerator, where each read waits for the steps before it


class DivergenceError(InputError):
    pass


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)  # one row per validation
    audits: list[dict[str, Any]] = field(default_factory=list)
    since_validation: MetricSums = field(default_factory=dict)

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each step that had a validation or an audit."""
        merged: dict[int, dict[str, Any]] = {}
        for row in self.history + self.audits:
            merged.setdefault(row["step"], {}).update(row)
        return [merged[step] for step in sorted(merged)]


class Trainer:
    def __init__(self, stepper: Stepper, display: Display) -> None:
        self.stepper, self.display, self.run = stepper, display, stepper.run
        self.config, self.options, self.folder = self.run.config, self.run.config.trainer, self.run.folder
        self.accelerator, self.model, self.ema_model = self.run.accelerator, stepper.model, stepper.ema_model
        self.about = self.run.about()
        self.best_weights: dict[str, Tensor] | None = None  # with `keep=best`
        self.has_last_ema = True  # once the best weights take its place, the checkpoint must stay as it is
        self.progress = Progress()
        self.steps_between_reads = 1

    def fit(self, pause_at: int | None = None) -> None:
        """Train, test and write the result. With `pause_at`, stop at that step or earlier, with only a checkpoint."""
        params, device = count_parameters(self.model), self.accelerator.device.type
        self.last_step = pause_at or self.options.max_steps
        self.display.announce(params)
        self._resume()
        self.started = time.monotonic() - self.progress.seconds
        with ExitStack() as stack:
            self.interrupted = stack.enter_context(deferred_interrupts())
            stack.enter_context(auto.DECISIONS.stopping_trials_at(self.interrupted))
            self._save()
            self.trackers = stack.enter_context(open_trackers(self.run, self.progress.rows()))
            steps = range(self.progress.step, self.options.max_steps)
            self.batches = stack.enter_context(closing(in_order(self.stepper.batches, steps, self.options.workers)))
            self.display.start(self.progress.step)
            stack.callback(self.display.stop)
            self._train()
            self._save()
            if pause_at is not None:
                self._save_if_due()  # a signal may have come while it saved
                return
            if self.best_weights is not None:
                self.ema_model.load_state_dict(self.best_weights)
                self.has_last_ema = False
            test, details = self._evaluate("test")
            self.trackers.log({"step": self.progress.step, "test": test})
        self.folder.write_weights(self.ema_model.state_dict(), self.about)
        result = Result(
            path=self.folder.path,
            mixer=self.config.mixer_name,
            task=self.config.task.name,
            seed=self.config.seed,
            params=params,
            state_bytes=state_bytes(self.ema_model.backbone, self.run.task.seq_len),
            steps=self.progress.step,
            seconds=round(time.monotonic() - self.started, 2),
            validation=self._kept_row()["validation"] | self._validation_baseline,
            test=test | self._baseline("test"),
            reached_target=None if self.options.target_accuracy is None else self._has_reached_target(),
            levelled_off=None if self.options.patience is None else self._has_levelled_off(),
            device=device,
            hardware=hardware(device),
            threads=torch.get_num_threads() if device == "cpu" else None,
            best_step=self._kept_row()["step"] if self.options.keep == "best" else None,
            details=details,
            ess=brief_audit(self.ema_model, self.run),
        )
        self.folder.write_result(result)

    def _train(self) -> None:
        progress, options = self.progress, self.options
        while True:
            is_due = progress.step == self.last_step or progress.step % options.eval_every == 0
            if is_due and progress.since_validation.get("scored"):
                self._validate()
            if options.ess_every and progress.step % options.ess_every == 0:
                self._audit()
            if progress.step >= self.last_step or self._has_reached_target() or self._has_levelled_off():
                return
            self._take_steps()
            self.display.stepped(progress.step, self._train_scores())
            self._save_if_due()

    def _take_steps(self) -> None:
        """Queue steps up to the next read of their metrics. Nothing is saved before that read has found them finite."""
        progress, options, began = self.progress, self.options, time.monotonic()
        until_due = [period - progress.step % period for period in (options.eval_every, options.ess_every) if period]
        count = min(self.steps_between_reads, self.last_step - progress.step, *until_due)
        graph = self.stepper.graph
        was_eager = graph is None or graph.why_eager is not None
        for step in range(progress.step, progress.step + count):
            self.stepper.advance(step, next(self.batches))
        if graph is not None and graph.why_eager is not None and not was_eager:
            self.display.say(f"The step runs without a CUDA graph, since {graph.why_eager}.")

        sums, norm = self.stepper.read_metrics()
        progress.step += count
        self._check_finite("loss", sums["loss"])
        if self.accelerator.scaler is None:  # float16's scaler expects overflows, and skips those steps
            self._check_finite("gradient", norm)
        progress.since_validation = {name: (progress.since_validation.get(name) or 0) + sums[name] for name in sums}
        if self.accelerator.device.type != "cpu":
            # All processes must read at the same steps, so they share one clock.
            seconds = all_reduce_sum([time.monotonic() - began], self.accelerator)[0] / self.accelerator.num_processes
            self.steps_between_reads = max(int(count * SECONDS_BETWEEN_READS / seconds), 1)

    def _validate(self) -> None:
        progress = self.progress
        row = {
            "step": progress.step,
            "lr": learning_rate(progress.step - 1, self.options),
            "train": self._train_scores(),
            "validation": self._evaluate("validation")[0],
            "seconds": round(time.monotonic() - self.started, 2),
        }
        progress.history.append(row)
        if self.options.keep == "best" and row is self._kept_row():
            self.best_weights = {key: value.to("cpu", copy=True) for key, value in self.ema_model.state_dict().items()}
        progress.since_validation = {}
        self._log(row)

    def _audit(self) -> None:
        progress = self.progress
        if not progress.audits or progress.audits[-1]["step"] != progress.step:  # a resumed run may have it
            progress.audits.append({"step": progress.step, "ess": brief_audit(self.ema_model, self.run)})
            self._log(progress.audits[-1])

    def _log(self, row: dict[str, Any]) -> None:
        self.folder.write_metrics(self.progress.rows())
        self.display.logged(row)
        self.trackers.log(row)

    def _evaluate(self, split: str) -> tuple[dict[str, float], dict[str, Any]]:
        """Return a split's overall scores, and its scores by class."""
        # Several processes have different numbers of microbatches, so they could not agree to stop between them.
        pause = self._save_if_due if self.accelerator.num_processes == 1 else lambda: None
        metrics = evaluate(self.ema_model, self.run, split, self.stepper.micro_batch_size, pause)
        self._check_finite(f"{split} loss", metrics["loss"])
        return metrics, metrics.pop("details", {})

    def _kept_row(self) -> Mapping[str, Any]:
        return kept_row(self.progress.history, self.options)

    def _train_scores(self) -> dict[str, float]:
        return self.stepper.objective.means(self.progress.since_validation)

    def _baseline(self, split: str) -> dict[str, float]:
        return self.run.baseline(self.run.held_out(split, self.options.eval_examples))

    @cached_property
    def _validation_baseline(self) -> dict[str, float]:
        return self._baseline("validation")

    @cached_property
    def _targets_per_example(self) -> float:
        return self.run.targets_per_example()

    def _has_reached_target(self) -> bool:
        return has_reached_target(self.progress.history, self.options)

    def _has_levelled_off(self) -> bool:
        if self.options.patience is None or self.progress.since_validation:  # only a validation can change the answer
            return False
        baseline, targets = self._validation_baseline, self._targets_per_example
        return has_levelled_off(self.progress.history, self.options, baseline, targets)

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"Training diverged: the {what} is {value} after {self.progress.step} steps. "
                f"The checkpoint of step {self.saved_step} stays in {self.folder.path}. "
                f"Try a lower trainer.lr than {self.options.lr:g}."
            )

    def _save_if_due(self) -> None:
        if all_reduce_sum([self.interrupted.is_set()], self.accelerator)[0]:
            if self.has_last_ema:
                self._save()
            raise KeyboardInterrupt(
                f"Stopped at step {self.progress.step}, and saved in {self.folder.path}. The same command resumes it."
            )
        if time.monotonic() >= self.next_save and self.progress.step > self.saved_step:
            self._save()

    def _save(self) -> None:
        began = time.monotonic()
        self._check_finite(
            "largest weight", float(torch.stack([p.detach().abs().max() for p in self.model.parameters()]).max())
        )
        self.progress.seconds = began - self.started
        scaler = self.accelerator.scaler
        self.folder.write_checkpoint(
            {
                "model": self.model.state_dict(),
                "average": self.ema_model.state_dict(),
                "best": self.best_weights,
                **self.about,
                "optimizer": self.stepper.optimizer.state_dict(),
                "scaler": None if scaler is None else scaler.state_dict(),
                "progress": asdict(self.progress),
            }
        )
        self.saved_step = self.progress.step
        self.next_save = began + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / CHECKPOINT_SHARE_OF_TIME)

    def _resume(self) -> None:
        if checkpoint := self.folder.read_checkpoint():
            self.model.load_state_dict(checkpoint["model"])
            self.ema_model.load_state_dict(checkpoint["average"])
            load_optimizer(self.stepper.optimizer, checkpoint["optimizer"], self.stepper.lr)
            if checkpoint["scaler"] and self.accelerator.scaler is not None:
                self.accelerator.scaler.load_state_dict(checkpoint["scaler"])
            self.best_weights = checkpoint.get("best")
            self.progress = Progress(**checkpoint["progress"])
            self.display.say(f"Resuming from step {self.progress.step}.")
        self.saved_step = self.progress.step
        self.folder.write_metrics(self.progress.rows())
