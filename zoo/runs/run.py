"""A run: its config, task, data, model and device, each made once."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.data.splits import Sampler, Split
from zoo.mixers.base import takes_mask
from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.runs.devices import PrivateAccelerator, is_main_process, start_accelerator
from zoo.runs.folder import FollowedFolder, RunFolder, folder_in
from zoo.runs.model import Model, build_model
from zoo.runs.transfer import Transfer, text_inputs, transfer, weights_digest
from zoo.settings.identity import PATHS
from zoo.settings.inheritance import Base
from zoo.settings.options import complete
from zoo.settings.plugins import PathLike, Plugins, load_plugins
from zoo.settings.resolve import resolve_with_task
from zoo.settings.schema import RunConfig
from zoo.tasks.base import TASKS, Task, load_splits
from zoo.tasks.objectives import OBJECTIVES, Objective
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of
from zoo.utils.seeding import global_seed

Options = TypeVar("Options")

RUNS = Path("runs")
RUN_KEYS = ("plugins", *PATHS, "task.tokenizer", "trainer.device")  # for any command that opens a run
EVAL_KEYS = (*RUN_KEYS, "trainer.precision", "trainer.eval_examples", "trainer.accumulate")


class Run:
    """One run. All but the config and the task is made at its first use, so a model opens without its data."""

    model: Model  # the trained one, once `open` or `load_model` has read it
    base: "Run | None" = None  # the run that `init` names, for a new run
    transferred: Transfer  # from it, once `initial_model` has run

    def __init__(self, config: RunConfig, task: Task, out: PathLike | None = None, parent: Path = RUNS) -> None:
        self.config, self.task, self._out, self._parent = config, task, out, parent

    @classmethod
    def create(
        cls,
        settings: Mapping[str, Any],
        out: PathLike | None = None,
        parent: Path = RUNS,
        digests: dict[str, str | None] | None = None,
    ) -> "Run":
        """The run that the settings of `zoo train` describe, in `out` or else under `parent`. Nothing is written yet.

        Runs that are created together share `digests`, so that the data of each task is hashed once.
        """
        if settings.get("init") is None:
            run = cls(*resolve_with_task(settings), out, parent)
        else:
            base = cls._open_base(settings)
            inputs = text_inputs(base.task)
            tokenizer = None if inputs is None else inputs.tokenizer
            config, task = resolve_with_task(
                settings, Base(base.config, base.task.seq_len, inputs is not None, tokenizer)
            )
            init = {"path": str(base.folder.path.resolve()), "sha256": weights_digest(base.model)}
            run = cls(replace(config, init=init), task, out, parent)
            run.base = base
        digests = {} if digests is None else digests
        if (key := repr((run.config.task, run.config.seed))) not in digests:
            digests[key] = run.loaded_digest()
        run.config = replace(run.config, loaded=digests[key])
        return run

    @classmethod
    def _open_base(cls, settings: Mapping[str, Any]) -> "Run":
        path, task = settings["init"], settings.get("task")
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"init takes the folder of one run, such as result.path, and not {path!r:.60}.")
        tokenizer = settings.get("task.tokenizer") or (task.get("tokenizer") if isinstance(task, Mapping) else None)
        has_moved = tokenizer and RunFolder(user_path(path)).read_config()["task"].get("tokenizer")  # as in release 0.1
        return cls.open(
            path, {"plugins": settings.get("plugins")} | ({"task.tokenizer": tokenizer} if has_moved else {})
        )

    @classmethod
    def open(cls, path: PathLike, settings: Mapping[str, Any] | None = None) -> "Run":
        """A trained run. `settings` may have the `EVAL_KEYS`."""
        config = _stored_config(RunFolder(user_path(path)), settings or {})
        run = cls(config, config.create_task(), path)
        run.load_model()
        return run

    def load_model(self, *, keep_length: bool = False) -> None:
        """Set `model` from the folder's weights. Its labels also number the classes of any data that loads later."""
        weights, about = self.folder.read_weights()
        self.task.labels = about["labels"]
        self.task._restore(about.get("task"))
        if not keep_length:
            self.task.seq_len = about.get("seq_len", self.task.seq_len)
        if objective := self.task._objective or OBJECTIVES.get(about["objective"]):
            self.objective = objective
        try:
            self.model = build_model(self.config, self.task).eval()
        except AttributeError:  # a user's encoder or head may need what `load` finds in the data
            self.model = self.untrained_model().eval()
        try:
            self.model.load_state_dict(weights)
        except RuntimeError as error:
            path = self.folder.path
            raise InputError(f"The weights in {path} do not fit its config or its plugins. {error}") from error
        self.model.objective = objective

    def has_its_data(self) -> bool:
        """Whether the task's data is still that which the config names."""
        if self.config.loaded is not None and self.loaded_digest() != self.config.loaded:
            return False
        return self.task.fingerprint() == self.config.data

    def loaded_digest(self) -> str | None:
        """A hash of the data that the task's fingerprint does not cover."""
        return self.task._digest(lambda: self.splits)

    def with_config(self, config: RunConfig, out: PathLike | None = None) -> "Run":
        """Another run on the same task and data."""
        other = Run(config, self.task, out)
        other.splits = self.splits
        return other

    @cached_property
    def folder(self) -> RunFolder:
        path = folder_in(self._parent, self.config) if self._out is None else user_path(self._out)
        return RunFolder(path) if is_main_process() else FollowedFolder(path)

    @cached_property
    def splits(self) -> dict[str, Split | Sampler]:
        return load_splits(self.task, self.config.seed)

    @cached_property
    def objective(self) -> Objective:
        return self.task._objective_for(self.examples(1).targets)

    @cached_property
    def accelerator(self) -> PrivateAccelerator:
        return start_accelerator(self.config.trainer, has_users_code=bool(self.config.plugins))

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @cached_property
    def output(self) -> Tensor:
        """Shaped like the outputs for one example. Only a user's head, which may read values, really runs."""
        has_mask = self.examples(1).mask is not None  # this loads the data, from which the head's size may come
        dim, is_built_in = self.config.model["dim"], TASKS.is_built_in(self.config.task["name"])
        device = torch.device("meta") if is_built_in else self.device
        with global_seed(self.config.seed, "probe"), torch.no_grad():
            with device if is_built_in else nullcontext():
                head = self.task.head(dim).to(device).eval()
            x = torch.zeros(1, self.task.seq_len, dim, device=device)
            if has_mask and takes_mask(head):
                return head(x, mask=torch.ones_like(x[..., 0], dtype=torch.bool))
            return head(x)

    def untrained_model(self) -> Model:
        self.splits  # noqa: B018 (the head's size may come from the data)
        return build_model(self.config, self.task)

    def initial_model(self) -> Model:
        """The model that training starts from."""
        model = self.untrained_model()
        if self.base is not None:
            self.transferred = transfer(self.base.model, model)
        return model

    def held_out(self, name: str, most: int | None) -> Split:
        split = self.splits[name]
        assert isinstance(split, Split)
        return split.sample(most)

    def examples(self, most: int) -> Batch:
        """A fixed sample of the validation split."""
        return self.held_out("validation", most).whole()

    def targets_per_example(self) -> float:
        """How many are scored, in a few examples."""
        batch = self.examples(8)
        return max(float(self.objective.count(batch.targets)) / batch.size, 1)

    def baseline(self, split: Split) -> dict[str, float]:
        """The number of examples, and what guessing scores on them."""
        if type(self.task).guessing is Task.guessing:
            score = self.objective.baseline(batch.targets for batch in split.batches())
        else:
            score = self.task.guessing(*split.whole()[:2])
        name = self.objective.primary.baseline
        return {"examples": len(split)} | ({} if score is None else {name: float(score)})


def load(run: PathLike, *, plugins: Plugins | None = None) -> Model:
    """The trained model of a run, on the CPU and in eval mode, with `preprocess` and `labels`.

    A run that used plugins needs them named again: opening a run never imports code by itself.
    """
    opened = Run.open(run, {"plugins": plugins})
    if opened.task._objective is not None:
        opened.model.to_units = opened.task._objective.to_units
    return opened.model


def open_with_options(path: PathLike, settings: Mapping[str, Any], kind: type[Options]) -> tuple[Options, Run]:
    """Open a run for a command whose own settings are the fields of `kind`."""
    own = parameters_of(kind)
    check_options("key", settings, [*own, *RUN_KEYS])
    options = kind(**complete("", own, {key: value for key, value in settings.items() if key in own}))
    return options, Run.open(path, {key: value for key, value in settings.items() if key not in own})


def _stored_config(folder: RunFolder, settings: Mapping[str, Any]) -> RunConfig:
    check_options("key", settings, EVAL_KEYS)
    stored = folder.read_config()
    stored["trainer"]["device"] = "auto"  # it may have been trained on another machine
    for key in settings.keys() - {"plugins"}:
        section, option = key.split(".")
        stored[section][option] = settings[key]
    _load_named_plugins(stored, settings.get("plugins"))
    return RunConfig.from_dict(stored)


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
