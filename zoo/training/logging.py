"""Show a run's progress while it trains, and its summary when it ends."""

import shlex
import time
from collections.abc import Mapping
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from zoo.data.splits import Split
from zoo.runs.devices import is_main_process
from zoo.runs.folder import Result
from zoo.runs.run import Run
from zoo.runs.transfer import text_inputs
from zoo.scoring import breakdown
from zoo.scoring.metrics import RMSE, beats_baseline, in_words, primary_metric
from zoo.tasks import Task
from zoo.utils.formatting import duration, plain_console
from zoo.utils.words import as_words

SECONDS_BETWEEN_LINES = 30  # where there is no bar, and validations are far apart
CLASSES_SHOWN, MAX_CLASSES = 12, 200  # more labels than that are a vocabulary, and are not listed
LONGEST_FOR_ATTENTION = 2048  # beyond it, a run of attention takes too long to suggest
WEAKEST_SHOWN = 4


class Display:
    """A Display shows a progress bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config
        self.console = plain_console(quiet=run.config.trainer.quiet or not is_main_process())
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        is_live = self.console.is_terminal or self.console.is_jupyter
        self.bar = Progress(*columns, console=self.console, transient=True) if is_live else None

    def say(self, text: str) -> None:
        self.console.print(text)

    def announce(self, params: int) -> None:
        run, processes = self.run, self.run.accelerator.num_processes
        where = run.device.type if processes == 1 else f"{run.device.type} in {processes} processes"
        self.say(
            f"Training {self.config.mixer_name} on {self.config.task.name}: {params:,} parameters, "
            f"{run.task.seq_len:,} tokens, on {where}, in {run.folder.path}"
        )
        sizes = (
            f"{len(split):,} {name}" if isinstance(split, Split) else "new ones for each step of training"
            for name, split in run.splits.items()
        )
        line, labels = f"Examples: {', '.join(sizes)}", run.task.labels or []
        if 0 < len(labels) <= MAX_CLASSES and run.objective.primary.is_share:
            line += f"; classes: {', '.join(labels[:CLASSES_SHOWN])}" + (", …" if len(labels) > CLASSES_SHOWN else "")
        self.say("\n".join([*run.task.data_notes(), line]))
        if run.base is not None:
            self.say(f"Starting from {run.base.folder.path}. {run.transferred}")
            if run.task.data_schema() and len(run.base.history_or_nothing().train):
                self.say("Records that the earlier run was trained on are not held out, so scores are of unseen ones.")

    def start(self, step: int) -> None:
        self.first_step = step
        self.started = self.last_line = time.monotonic()
        if target := self.config.trainer.target_accuracy:
            self.say(f"Training stops as soon as validation accuracy reaches {target:.1%}.")
        if self.bar is not None:
            self.bar_task = self.bar.add_task("", total=self.config.trainer.max_steps, completed=step)
            self.bar.start()

    def stop(self) -> None:
        if self.bar is not None:
            self.bar.stop()

    def stepped(self, step: int, train: Mapping[str, float]) -> None:
        if self.bar is not None:
            self.bar.update(self.bar_task, completed=step, description=f"{in_words(train)}  {self._time_left(step)}")
        elif time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._line(step, f"train {in_words(train)}")

    def logged(self, row: Mapping[str, Any]) -> None:
        if "ess" in row:
            self._line(row["step"], f"ESS {memory_use(row['ess']) or 'not available'}")
        else:
            self._line(row["step"], f"train {in_words(row['train'])}  validation {in_words(row['validation'])}")

    def summarise(self, result: Result, settings: Mapping[str, Any]) -> None:
        target = self.config.trainer.target_accuracy
        ending = {
            None: "Finished",
            True: f"Reached the target of {target or 0:.1%} validation accuracy after",
            False: f"Did not reach the target of {target or 0:.1%} validation accuracy in",
        }[result.reached_target]
        if result.levelled_off and not result.reached_target:
            ending = "Levelled off after"
        self.say(f"\n{ending} {result.steps:,} steps ({duration(result.seconds)}).")
        if result.best_step not in (None, result.steps):
            self.say(f"The weights of step {result.best_step:,} were the best on validation, and are kept.")
        self.say(split_lines({"validation": result.validation, "test": result.test | {"details": result.details}}))
        used, note = memory_use(result.ess), result.ess.get("note", "")
        self.say(f"  {'ESS':10}  {used}  ({note.rstrip('.')})" if used else f"  {note}")
        self.say(f"The run is in {result.path}\n\nNext:")
        for command, purpose in self._suggestions(result, settings):
            self.say(f"  {command}    # {purpose}")

    def _suggestions(self, result: Result, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        paths = [plugin.path for plugin in self.config.plugins]
        plugins = as_words({"plugins": paths} if paths else {})
        commands = [(["eval", str(result.path), *plugins], "score it again")]
        if "forward" in result.ess:
            commands.insert(0, (["audit", str(result.path), *plugins], "see how much memory each layer uses"))
        task, schema, text = self.run.task, self.run.task.data_schema(), text_inputs(self.run.task)
        predicts_tokens = schema is not None and schema.targets is None
        if type(task).read is not Task.read or (schema is not None and not predicts_tokens):
            commands.append((["predict", str(result.path), "FILE", *plugins], "predict for your own files"))
        if predicts_tokens and task.causal and text:
            prompt = {None: "The", "dna": "ATG", "protein": "M"}[text.letters]
            commands.append((["generate", str(result.path), f"prompt={prompt}", *plugins], "continue a text"))
        if self.config.task.name == "match":
            commands.append((["embed", str(result.path), "FILE", "out=vectors.npy", *plugins], "embed your texts"))
        if predicts_tokens:
            commands.append(
                (["train", f"init={result.path}", "task=classify", "task.path=FILE", *plugins], "fine-tune")
            )
        if text:
            commands.append((["export", str(result.path), "out=DIR", *plugins], "use it in transformers"))
        if self.config.trainer.schedule == "constant" and not (result.reached_target or result.levelled_off):
            longer = {**settings, "trainer.max_steps": 2 * result.steps, "out": str(result.path)}
            commands += [] if self.config.teacher else [(["train", *as_words(longer)], "train it further")]
        if self.config.teacher or self.config.init:
            return _as_commands(commands)
        first_choice = "gla" if task.causal else "orchid"
        second_choice = "attention" if task.seq_len <= LONGEST_FOR_ATTENTION else "hyena"
        rival = {"mixer": second_choice if result.mixer == first_choice else first_choice}
        own = ("mixer", "plugins", "trainer.decay_penalty")
        shared = {key: value for key, value in settings.items() if not key.startswith(own)}
        if "mixer.dim" in settings:
            shared["model.dim"] = settings["mixer.dim"]
        commands.append((["train", *as_words(rival | shared), *plugins], "compare another mixer"))
        return _as_commands(commands)

    def _line(self, step: int, text: str) -> None:
        total = str(self.config.trainer.max_steps)
        self.say(f"step {step:>{len(total)}}/{total}  {text}" + ("" if self.bar else f"  {self._time_left(step)}"))
        self.last_line = time.monotonic()

    def _time_left(self, step: int) -> str:
        options = self.config.trainer
        per_step = (time.monotonic() - self.started) / max(step - self.first_step, 1)
        if step == self.first_step:
            return ""
        left = f"{duration(per_step * (options.max_steps - step))} left"
        return f"at most {left}" if options.target_accuracy or options.patience else left


def _as_commands(commands: list[tuple[list[str], str]]) -> list[tuple[str, str]]:
    return [(shlex.join(["zoo", *words]), purpose) for words, purpose in commands]


def memory_use(audit: Mapping[str, Any]) -> str:
    """Describe entropy-ESS per channel, out of its ceiling, or else the total where a Jacobian gave only that."""
    audited = ((direction, audit[direction]) for direction in ("forward", "backward") if direction in audit)
    return ", ".join(
        f"{ess['entropy']:.1f} of a possible {ess['ceiling']:.1f} {way}"
        if "entropy" in ess
        else f"{ess['total']:.0f} in total {way}"
        for way, ess in audited
        if ess
    )


def split_lines(splits: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for split, metrics in splits.items():
        primary, guessing = primary_metric(metrics), ""
        if primary.baseline in metrics:
            rule = "the training mean" if primary is RMSE else "guessing"
            guessing = f"; {rule} scores {primary.show(metrics[primary.baseline])}"
        lines.append(f"  {split:10}  {in_words(metrics)}  ({metrics['examples']:,} examples{guessing})")
        if further := _further_scores(metrics):
            lines.append(f"{'':14}{further}")
        if split != "validation" and breakdown.is_breakdown(metrics.get("details", {})):
            lines += [f"{'':14}{line}" for line in breakdown.as_lines(metrics["details"])]
        elif split != "validation" and len(metrics.get("details", ())) > 1:
            lines.append(f"{'':14}{_details(metrics['details'])}")
        if split != "validation" and not beats_baseline(metrics):
            lines.append(f"{'':14}This run does not beat that baseline.")
        if "perplexity" in metrics:
            lines.append(f"{'':14}perplexity {metrics['perplexity']:.2f}")
        if "recall_perplexity" in metrics:
            count = metrics["recall_tokens"]
            recalled = "token that repeats" if count == 1 else f"{count:,} tokens that repeat"
            lines[-1] += f", and {metrics['recall_perplexity']:.2f} on the {recalled} a rare bigram"
    return "\n".join(lines)


def _further_scores(metrics: Mapping[str, Any]) -> str:
    """Format the scores other than the primary metric, each with its baseline if it has one."""
    baselines = {"mcc": 0, "auroc": 0.5} | {
        name.removeprefix("baseline_"): value for name, value in metrics.items() if name.startswith("baseline_")
    }
    shown = [
        name
        for name in ("span_f1", "f1", "macro_f1", "mcc", "auroc", "mae", "r2", "spearman", "cosine")
        if name in metrics
    ]
    beside = {name: f" (baseline {RMSE.number(value)})" for name, value in baselines.items()}
    return ", ".join(f"{name} {RMSE.number(metrics[name])}{beside.get(name, '')}" for name in shown)


def _details(details: Mapping[str, Mapping[str, float]]) -> str:
    """List the classes or targets with the lowest scores. `result.json` has all of them."""
    metric = "f1" if "f1" in next(iter(details.values())) else "r2"
    weakest = sorted(details, key=lambda name: details[name][metric])[:WEAKEST_SHOWN]
    return f"lowest {metric}: " + ", ".join(f"{name} {details[name][metric]:.2f}" for name in weakest)
