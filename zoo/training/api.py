"""Training a run, and using a trained one."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from zoo.errors import InputError, unknown
from zoo.files import user_path
from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.registry import check_options, parameters_of
from zoo.seeds import global_seed
from zoo.tasks import TASKS
from zoo.training import scoring
from zoo.training.batches import Data
from zoo.training.config import RunConfig
from zoo.training.devices import start_accelerator
from zoo.training.display import Display
from zoo.training.distributed import is_main_process
from zoo.training.model import Model, build_model
from zoo.training.options import complete
from zoo.training.plugins import PathLike, Plugins, load_plugins
from zoo.training.run_folder import WEIGHTS, FollowedFolder, Result, RunFolder
from zoo.training.settings import resolve
from zoo.training.sizing import check_backbone, choose_micro_batch_size
from zoo.training.stepping import Stepper, check_decay_penalty
from zoo.training.tracking import check_tensorboard
from zoo.training.trainer import Trainer
from zoo.training.users_mixers import check_users_mixers

Options = TypeVar("Options")

RUN_KEYS = ("plugins", "task.path", "task.tokenizer", "trainer.device")  # for any command that opens a run
EVAL_KEYS = (*RUN_KEYS[1:], "trainer.precision", "trainer.eval_examples", "trainer.accumulate")


def train(*, out: PathLike | None = None, **settings: Any) -> Result:
    """Train, resume or report a run, as `zoo train` does, with the same keys.

    A mapping stands for dotted keys:

        zoo.train(mixer={"name": "orchid", "transform": "dft"}, task="recall", trainer={"max_steps": 500})
    """
    return fit(resolve(settings), out, settings)


def fit(
    config: RunConfig, out: PathLike | None, settings: Mapping[str, Any], make_stepper: Callable[..., Stepper] = Stepper
) -> Result:
    folder = (RunFolder if is_main_process() else FollowedFolder)(
        Path("runs", config.name) if out is None else user_path(out)
    )
    display = Display(config)
    folder.check_holds_no_other(config)
    if folder.is_finished():
        change = "change an option, the seed or out=DIR" if out is None else "choose another out=DIR"
        display.say(f"This run has finished already. For a new one, {change}.")
    else:
        with global_seed(config.seed, "set-up"), torch.enable_grad():
            _train(config, folder, display, make_stepper)
    result = folder.read_result()
    display.summarise(result, settings)
    return result


def _train(config: RunConfig, folder: RunFolder, display: Display, make_stepper: Callable[..., Stepper]) -> None:
    if config.trainer.tensorboard:
        check_tensorboard()
    accelerator = start_accelerator(config.trainer, has_users_code=bool(config.plugins))
    check_backbone(config, accelerator.device)
    check_decay_penalty(config)
    data = Data(config.create_task(), config.seed)
    micro_batch_size = choose_micro_batch_size(config, data.task, accelerator.device)
    check_users_mixers(config, data.task)
    with folder.claim(config):
        if not folder.is_finished():  # another process may have got there meanwhile
            Trainer(config, make_stepper(config, data, accelerator, micro_batch_size), folder, display).run()
    accelerator.wait_for_everyone()


def load(run: PathLike, *, plugins: Plugins | None = None) -> Model:
    """The trained model of a run, on the CPU and in eval mode, with `preprocess` and `labels`.

    A run that used plugins needs them named again: opening a run never imports code by itself.
    """
    return open_run(run, {"plugins": plugins})[1]


def evaluate(run: PathLike, settings: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """A run's scores on its validation and test data, or on the data at another `task.path`."""
    config, model = open_run(run, settings)
    accelerator, most = start_accelerator(config.trainer), config.trainer.eval_examples
    if model.task.fingerprint() != config.data:
        warnings.warn("These are not the data files that the run was trained with.", stacklevel=1)
    data = Data(model.task, config.seed)
    micro_batch_size = choose_micro_batch_size(config, model.task, accelerator.device)
    prepared = accelerator.prepare_model(model, evaluation_mode=True)
    return {
        split: scoring.evaluate(prepared, data, split, most, micro_batch_size, accelerator) | data.about(split, most)
        for split in ("validation", "test")
    }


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
