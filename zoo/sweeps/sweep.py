"""Train a run for each combination of values, for `zoo train -m`."""

import shlex
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from zoo.runs.folder import Result
from zoo.runs.run import Run
from zoo.scoring.metrics import primary_metric
from zoo.settings.schema import DataDigest
from zoo.sweeps.failures import classify
from zoo.sweeps.launcher import KilledError, Launcher, is_launcher_key
from zoo.training.api import train
from zoo.training.distributed import refuse_several_processes
from zoo.utils.errors import InputError
from zoo.utils.formatting import plain_console, show_table
from zoo.utils.io import user_path
from zoo.utils.system import keep_freed_memory
from zoo.utils.words import as_words


def run_sweep(settings: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> None:
    """Train every combination. All configs are checked first, and a run that fails does not stop the others."""
    refuse_several_processes("A sweep")
    parent = user_path(settings.get("out", "runs"))
    launcher = Launcher(settings, parent)
    shared = {key: value for key, value in settings.items() if key != "out" and not is_launcher_key(key)}
    points: dict[Path, dict[str, Any]] = {}
    steps: dict[Path, int] = {}
    digests: dict[str, DataDigest] = {}
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        run = Run.create(shared | point, parent=parent, digests=digests)
        points.setdefault(run.folder.path, point)
        if steps.setdefault(run.folder.path, run.config.trainer.max_steps) != run.config.trainer.max_steps:
            raise InputError(
                "With a constant schedule, a longer run extends a shorter. Give trainer.max_steps only one value."
            )

    say = plain_console().print
    say(f"{len(points)} runs, in {parent}")
    silence = {} if launcher.is_serial else {"trainer.quiet": True}
    ends = launcher.map(_train, [{**silence, **shared, **point, "out": out} for out, point in points.items()])
    outcomes = [_in_words(end) if isinstance(end, KilledError) else end for end in ends]
    say()
    show_table(_summary(list(points.values()), outcomes), indent=0)
    say(f"\nFor a figure and a table: {shlex.join(['zoo', 'report', str(parent), 'out=figure'])}")
    if failed := sum(isinstance(outcome, str) for outcome in outcomes):
        raise InputError(f"{failed} of {len(outcomes)} runs did not finish. The others are saved.")


def _train(settings: dict[str, Any]) -> Result | str:
    keep_freed_memory()
    try:
        return train(**settings)
    except Exception as error:
        return _in_words(error)


def _in_words(error: Exception) -> str:
    return str(classify(error))


def _summary(points: list[dict[str, Any]], outcomes: list[Result | str]) -> Iterator[tuple[str, ...]]:
    """Yield a row for each run, and then for each set of seeds."""
    over_seeds: dict[str, list[Result | str]] = {}
    for point, outcome in zip(points, outcomes, strict=True):
        name = " ".join(as_words(point))
        if isinstance(outcome, str):
            yield name, outcome
        else:
            yield name, f"validation {_score([outcome.validation])}  test {_score([outcome.test])}  {outcome.path}"
        others = " ".join(as_words({key: value for key, value in point.items() if key != "seed"}))
        over_seeds.setdefault(others, []).append(outcome)
    for others, group in over_seeds.items():
        tests = [outcome.test for outcome in group if isinstance(outcome, Result)]
        if len(tests) == len(group) > 1:
            yield others, f"test {_score(tests)} over {len(tests)} seeds"


def _score(splits: Sequence[Mapping[str, float]]) -> str:
    """Format the mean of the primary metric, and with several runs also its standard deviation."""
    metric = primary_metric(splits[0])
    values = [split[metric.name] for split in splits]
    text = metric.show(statistics.mean(values))
    if len(values) > 1:
        text += f" ± {metric.show(statistics.stdev(values))}"
    return text if metric.is_share else f"{metric.name} {text}"
