"""Prepare to score a trained run on its own task at another length, or with another number of pairs."""

import warnings
from dataclasses import replace
from typing import Any

from zoo.runs.run import Run
from zoo.settings.inheritance import stretched
from zoo.settings.schema import RunConfig, Spec, create_task
from zoo.tasks.synthetic.mqar import least_length
from zoo.utils.errors import InputError

MAX_TOKENS = 2**25  # of a held-out split, by default: 256 examples of 131,072


def at_length(run: Run, length: int, examples: int | None = None, **options: Any) -> Run:
    """Return the run with its trained weights, for scoring on at most `examples` of each split.

    `options` are further changes to the task.
    """
    config = config_at_length(run, length, examples, **options)
    other = Run(config, config.create_task(), run.folder.path)
    other.folder = run.folder
    other.load_model(keep_length=True)
    return other


def with_pairs(run: Run, pairs: Any, length: int | None, examples: int | None = None) -> Run:
    """Return an MQAR run for scoring on other `pairs`. With no `length`, its inputs grow to fit them."""
    task = run.config.task
    if task.name != "mqar":
        raise InputError(f"task.pairs is for runs on mqar, and this one is on {task.name}.")
    if length is None:
        needed = least_length(Spec.checked("task", task.with_options(pairs=pairs))["pairs"])
        length = max(task["length"], needed)
        if length > task["length"]:
            cause = f"{needed // 4} pairs do not fit the run's {task['length']} tokens"
            warnings.warn(f"{cause}, so it is scored at task.length={length}.", stacklevel=1)
    return at_length(run, length, examples, pairs=pairs)


def config_at_length(run: Run, length: int, examples: int | None = None, **options: Any) -> RunConfig:
    config = run.config
    if "length" not in config.task:
        raise InputError(
            f"The task {config.task.name} has no option task.length, so it cannot be scored at another length."
        )
    spec = Spec.checked("task", config.task.with_options(length=length, **options))
    task = create_task(spec, config.seed)
    examples = examples or max(MAX_TOKENS // spec["length"], 1)
    spec = spec.with_options(**{key: min(spec[key], examples) for key in task.split_size_options if spec.get(key)})
    stretch = task.seq_len / run.task.seq_len if task.stretches_with_length else 1
    return replace(
        config,
        task=spec,
        mixers=tuple(stretched(mixer, stretch) for mixer in config.mixers),
        trainer=replace(config.trainer, eval_examples=min(examples, config.trainer.eval_examples or examples)),
    )
