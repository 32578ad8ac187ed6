"""Training a run, and scoring a trained one."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from zoo.runs.data import Data
from zoo.runs.devices import start_accelerator
from zoo.runs.folder import FollowedFolder, Result, RunFolder
from zoo.runs.run import open_run
from zoo.settings.plugins import PathLike
from zoo.settings.resolve import resolve
from zoo.settings.schema import RunConfig
from zoo.training.distributed import is_main_process
from zoo.training.evaluate import evaluate
from zoo.training.logging import Display
from zoo.training.microbatch import check_backbone, choose_micro_batch_size
from zoo.training.preflight import check_users_mixers
from zoo.training.step import Stepper, check_decay_penalty
from zoo.training.tracking import check_tensorboard
from zoo.training.trainer import Trainer
from zoo.utils.io import user_path
from zoo.utils.seeding import global_seed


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


def evaluate_run(run: PathLike, settings: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """A run's scores on its validation and test data, or on the data at another `task.path`."""
    config, model = open_run(run, settings)
    accelerator, most = start_accelerator(config.trainer), config.trainer.eval_examples
    if model.task.fingerprint() != config.data:
        warnings.warn("These are not the data files that the run was trained with.", stacklevel=1)
    data = Data(model.task, config.seed)
    micro_batch_size = choose_micro_batch_size(config, model.task, accelerator.device)
    prepared = accelerator.prepare_model(model, evaluation_mode=True)
    return {
        split: evaluate(prepared, data, split, most, micro_batch_size, accelerator) | data.about(split, most)
        for split in ("validation", "test")
    }
