"""Opening a trained run."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.runs.data import Data
from zoo.runs.folder import WEIGHTS, RunFolder
from zoo.runs.model import Model, build_model
from zoo.settings.options import complete
from zoo.settings.plugins import PathLike, Plugins, load_plugins
from zoo.settings.schema import RunConfig
from zoo.tasks import TASKS
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of

Options = TypeVar("Options")

RUN_KEYS = ("plugins", "task.path", "task.tokenizer", "trainer.device")  # for any command that opens a run
EVAL_KEYS = (*RUN_KEYS[1:], "trainer.precision", "trainer.eval_examples", "trainer.accumulate")


def load(run: PathLike, *, plugins: Plugins | None = None) -> Model:
    """The trained model of a run, on the CPU and in eval mode, with `preprocess` and `labels`.

    A run that used plugins needs them named again: opening a run never imports code by itself.
    """
    return open_run(run, {"plugins": plugins})[1]


def open_run(run: PathLike, settings: Mapping[str, Any]) -> tuple[RunConfig, Model]:
    folder = RunFolder(user_path(run))
    stored = folder.read_config()
    stored["trainer"]["device"] = "auto"  # it may have been trained on another machine
    for key, value in settings.items():
        if key in EVAL_KEYS:
            section, option = key.split(".")
            stored[section][option] = value
        elif key != "plugins":
            raise unknown("key", key, ("plugins", *EVAL_KEYS))
    _load_named_plugins(stored, settings.get("plugins"))
    config = RunConfig.from_dict(stored)
    task = config.create_task()
    weights, task.labels = _stored_weights(folder)
    try:
        model = build_model(config, task)
    except AttributeError:  # a user's encoder or head that needs what `load` finds in the data
        model = build_model(config, Data(task, config.seed).task)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights in {folder.path} do not fit its config or its plugins. {error}") from error
    return config, model.eval()


def open_with_options(
    run: PathLike, settings: Mapping[str, Any], kind: type[Options]
) -> tuple[Options, RunConfig, Model]:
    """For a command whose own settings are the fields of `kind`."""
    own = parameters_of(kind)
    check_options("key", settings, [*own, *RUN_KEYS])
    options = kind(**complete("", own, {key: value for key, value in settings.items() if key in own}))
    return options, *open_run(run, {key: value for key, value in settings.items() if key not in own})


def _load_named_plugins(stored: Mapping[str, Any], plugins: Plugins | None) -> None:
    loaded = {plugin["sha256"] for plugin in load_plugins(plugins)}
    needed = [(MIXERS, spec["name"]) for spec in as_specs(stored["mixer"])] + [(TASKS, stored["task"]["name"])]
    for registry, name in needed:
        if name not in registry:
            paths = ",".join(plugin["path"] for plugin in stored["plugins"]) or "FILE.py"
            raise InputError(
                f"This run needs the {registry.kind} {name!r}, and opening a run imports no code by itself. "
                f"If you trust it, add plugins=[{paths}]"
            )
    if loaded and not loaded & {plugin["sha256"] for plugin in stored["plugins"]} and stored["plugins"]:
        warnings.warn("The plugins have changed since this run was trained.", stacklevel=1)


def _stored_weights(folder: RunFolder) -> tuple[dict[str, torch.Tensor], list[str] | None]:
    checkpoint = None if (folder.path / WEIGHTS).exists() else folder.read_checkpoint()
    if checkpoint is None:
        return folder.read_weights()
    step = checkpoint["progress"]["step"]
    warnings.warn(f"{folder.path} has no final weights. Using its checkpoint of step {step}.", stacklevel=1)
    return checkpoint["average"], checkpoint["labels"]
