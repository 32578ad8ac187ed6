"""Train a run, or score a trained one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from zoo.data.labelled import unseen_records
from zoo.data.sources.source import Source, checked
from zoo.data.splits import SPLITS
from zoo.runs.folder import Result
from zoo.runs.lengths import at_length, with_pairs
from zoo.runs.run import EVAL_KEYS, Run, open_for_new_files
from zoo.settings.plugins import PathLike
from zoo.training.evaluate import evaluate, score_split
from zoo.training.logging import Display
from zoo.training.microbatch import check_backbone, choose_micro_batch_size
from zoo.training.preflight import check_decay_penalty, check_users_mixers
from zoo.training.step import Stepper
from zoo.training.trackers import check_trackers
from zoo.training.trainer import Trainer
from zoo.utils.errors import InputError
from zoo.utils.formatting import transient_progress
from zoo.utils.io import user_path
from zoo.utils.registry import check_options
from zoo.utils.seeding import global_seed


def train(*, out: PathLike | None = None, **settings: Any) -> Result:
    """Train, resume or report a run, as `zoo train` does, with the same keys.

    A mapping stands for dotted keys:

        zoo.train(mixer={"name": "orchid", "transform": "dft"}, task="recall", trainer={"max_steps": 500})

    The keys are `mixer`, `task`, `model`, `trainer`, `seed`, `plugins` and `init`. `zoo list NAME` describes their
    options. The result has the run's `path`, and its scores in `validation` and `test`.
    """
    run = Run.create(settings, out)
    if run.config.task.name == "match":
        raise InputError(
            "The task match is trained by zoo convert. To train longer, give zoo convert a higher trainer.max_steps."
        )
    return fit(run, settings)


def fit(run: Run, settings: Mapping[str, Any] | None, make_stepper: Callable[[Run, int], Stepper] = Stepper) -> Result:
    """Train the run unless it has finished. Given the user's `settings`, also print a summary and commands to try."""
    display = Display(run)
    run.folder.check_holds_no_other(run.config)
    run.folder.check_steps(run.config)
    if run.folder.has_finished(run.config):
        is_named = not run.folder.path.name.startswith(run.config.name)
        change = "choose another out=DIR" if is_named else "change an option, the seed or out=DIR"
        display.say(
            "This stage has finished already."
            if settings is None
            else f"This run has finished already. For a new one, {change}."
        )
    else:
        _train(run, display, make_stepper)
    result = run.folder.read_result()
    if settings is not None:
        display.summarise(result, settings)
    return result


def train_until(run: Run, step: int) -> None:
    """Train the run up to `step`, unless it is there already or stops earlier. It is not tested, and can resume."""
    _train(run, Display(run), Stepper, pause_at=step)


def _train(
    run: Run, display: Display, make_stepper: Callable[[Run, int], Stepper], pause_at: int | None = None
) -> None:
    with global_seed(run.config.seed, "set-up"), torch.enable_grad():
        check_trackers(run.config.trainer)
        check_backbone(run)
        check_decay_penalty(run.config)
        run.folder.check_holds_no_other(run.config)
        run.keep_stored_reading()
        if run.base is not None:
            run.initial_model()  # weights that do not fit must leave no folder behind
        micro_batch_size = choose_micro_batch_size(run)
        check_users_mixers(run)
        with run.folder.claim(run.config, run.task.data_history()):
            if not run.folder.has_finished(run.config):  # another process may have got there meanwhile
                Trainer(make_stepper(run, micro_batch_size), display).fit(pause_at)
    run.accelerator.wait_for_everyone()


def evaluate_run(path: PathLike, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a run's scores on its validation and test data, or on test data of another length or other pairs."""
    check_options("key", settings, [*EVAL_KEYS, "task.length", "task.pairs"])
    run = Run.open(path, {key: value for key, value in settings.items() if key in EVAL_KEYS})
    run.check_splits_are_known()
    run.warn_of_other_data()
    if "task.pairs" in settings:
        harder = with_pairs(run, settings["task.pairs"], settings.get("task.length"), run.config.trainer.eval_examples)
        return score_held_out(harder, ["test"])
    if "task.length" in settings:
        return score_held_out(at_length(run, settings["task.length"], run.config.trainer.eval_examples), ["test"])
    return score_held_out(run, ["validation", "test"])


def score_held_out(run: Run, splits: Sequence[str]) -> dict[str, dict[str, Any]]:
    micro_batch_size, most = choose_micro_batch_size(run), run.config.trainer.eval_examples
    model = run.accelerator.prepare_model(run.model, evaluation_mode=True)
    scores = {}
    with transient_progress(quiet=run.config.trainer.quiet) as progress:
        for name in splits:
            split = run.held_out(name, most)
            bar = progress.add_task(f"Scoring the {name} data", total=math.ceil(len(split) / micro_batch_size))
            advance = partial(progress.advance, bar)
            scores[name] = evaluate(model, run, name, micro_batch_size, advance) | run.baseline(split)
    return scores


def evaluate_files(path: PathLike, files: Sequence[str], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a run's scores on all records of each labelled file or folder, except those that it was trained on."""
    options, run = open_for_new_files(path, settings)
    if (schema := run.task.data_schema()) is None or schema.targets is None:
        fix = "To score it on a share of other text, add task.path=FILE." if schema else "Name one run folder."
        raise InputError(f"A run on {run.config.task.name} takes no labelled files. {fix}")
    schema, history = options.applied_to(schema), run.history_or_nothing()
    model, scores = run.accelerator.prepare_model(run.model, evaluation_mode=True), {}
    for file in files:
        source = Source(user_path(file), options.reading(run.task).knowing(schema.roles.known_names), split="test")
        split = unseen_records(checked([source])[0], schema, history)
        if getattr(schema.targets, "window", None):  # a genome's scores would not fit in memory
            split = split.sample(run.config.trainer.eval_examples)
        run.splits = dict.fromkeys(SPLITS, split)
        scores[file] = score_split(model, run, split, choose_micro_batch_size(run)) | run.baseline(split)
    return scores
