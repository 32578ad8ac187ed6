"""Create or open a run. Its config, task, data, model and device are each made once."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.data.codecs.text import ModelText
from zoo.data.schema.schema import Schema
from zoo.data.splits import Sampler, Split
from zoo.data.splitting.history import History
from zoo.mixers.base import takes_mask
from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.models.digest import weights_digest
from zoo.runs import migration
from zoo.runs.devices import PrivateAccelerator, is_main_process, start_accelerator
from zoo.runs.folder import HISTORY, FollowedFolder, RunFolder, folder_in
from zoo.runs.hub_folder import HubFolder, open_folder
from zoo.runs.model import Model, build_model
from zoo.runs.sizes import with_parameter_count
from zoo.runs.transfer import Transfer, text_inputs, transfer
from zoo.scoring.objectives import OBJECTIVES, Objective
from zoo.settings.identity import PATHS
from zoo.settings.inheritance import Base
from zoo.settings.options import complete
from zoo.settings.plugins import PathLike, Plugins, load_plugins
from zoo.settings.resolve import parse
from zoo.settings.schema import DataDigest, Init, RunConfig
from zoo.tasks.base import TASKS, Findings, Prior, Task, load_splits, objective_for
from zoo.tasks.reading import NewFileOptions
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of
from zoo.utils.seeding import global_seed

Options = TypeVar("Options")

RUNS = Path("runs")
RUN_KEYS = ("plugins", *PATHS, "task.tokenizer", "trainer.device")  # for any command that opens a run
EVAL_KEYS = (*RUN_KEYS, "trainer.precision", "trainer.eval_examples", "trainer.accumulate")


class Run:
    """A Run holds a config and a task. It makes the rest at first use, so a model opens without its data."""

    model: Model  # the trained one, once `open` or `load_model` has read it
    base: "Run | None" = None  # the run that `init` names, for a new run
    transferred: Transfer  # what came from `base`, once `initial_model` has run
    _history: History | None = None

    def __init__(self, config: RunConfig, task: Task, out: PathLike | None = None, parent: Path = RUNS) -> None:
        self.config, self.task, self._out, self._parent = config, task, out, parent

    @classmethod
    def create(
        cls,
        settings: Mapping[str, Any],
        out: PathLike | None = None,
        parent: Path = RUNS,
        digests: dict[str, DataDigest] | None = None,
        base: "Run | None" = None,
    ) -> "Run":
        """Return the run that the settings of `zoo train` describe, in `out` or else under `parent`. It writes nothing.

        Runs that are created together share `digests`, so that the data of each task is hashed once. A `base` that is
        open already stands for `init`.
        """
        base = base if settings.get("init") is None else cls._open_base(settings)
        request = parse(settings, base.as_base() if base else None)
        task = request.task
        request.config(Findings(task.seq_len))  # a bad option is named before any data is read
        if base is not None:
            task.take_prior(
                Prior(base=base.task.data_schema(), history=lambda: base.history_or_nothing().for_another_run())
            )
        found = task.inspect_data()
        task.seq_len = found.seq_len
        run = cls(request.config(found), task, out, parent)
        digests = {} if digests is None else digests
        if (key := repr((run.config.task, run.config.seed, settings.get("init")))) not in digests:
            digests[key] = run.data_digest()
        init = Init(base.folder.reference, weights_digest(base.model)) if base else None
        run.config, run.base = replace(run.config, data=digests[key], init=init), base
        if base is not None and base.config.pretrained:
            run._check_lengths(base.model.backbone)
        if run.config.model.parameters:
            run.splits  # noqa: B018 (the head's size may come from the data)
            run.config = with_parameter_count(run.config, task)
        return run

    def _check_lengths(self, transformer: Any) -> None:
        fix = "task.length" if "length" in self.config.task else "task.max_length"
        what, length = self.task.longest_example()
        transformer.check_length(length, fix, what)

    @classmethod
    def _open_base(cls, settings: Mapping[str, Any]) -> "Run":
        if not isinstance(path := settings["init"], str | os.PathLike):
            raise InputError(f"init takes the folder of one run, such as result.path, and not {path!r:.60}.")
        folder = open_folder(path)
        needed = migration.settings_for_base(folder.read_config(), settings)
        return cls._open(folder, {"plugins": settings.get("plugins")} | needed)

    @classmethod
    def open(cls, path: PathLike, settings: Mapping[str, Any] | None = None) -> "Run":
        """Open a trained run, or a pretrained model as hf:NAME. `settings` may have the `EVAL_KEYS`."""
        return cls._open(open_folder(path), settings or {})

    @classmethod
    def _open(cls, folder: RunFolder, settings: Mapping[str, Any]) -> "Run":
        config = _stored_config(folder, settings)
        run = cls(config, config.create_task(), folder.path)
        run.folder = folder
        run.load_model()
        return run

    def as_base(self) -> Base:
        inputs = text_inputs(self.task)
        tokenizer = inputs.coder.content if inputs else None
        return Base(self.config, self.task.seq_len, inputs is not None, tokenizer, isinstance(inputs, ModelText))

    def load_model(self, *, keep_length: bool = False) -> None:
        """Set `model` from the folder's weights. From then on, the task reads data as the stored run did."""
        weights, about = self.folder.read_weights()
        about = migration.upgrade_about(about, self.config, self._result())
        self.task.labels = about["labels"]
        self.task.take_prior(Prior(about["schema"], history=self.history_or_nothing))
        if not keep_length:
            self.task.seq_len = about["seq_len"] or self.task.seq_len
        if objective := self.task.stated_objective() or OBJECTIVES.get(about["objective"]):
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

    def about(self) -> dict[str, Any]:
        """Return what is stored with the weights, so that the model opens without its data."""
        schema = self.task.data_schema()
        about = {"labels": self.task.labels, "objective": self.objective.name, "seq_len": self.task.seq_len}
        return about | {"schema": schema and schema.to_dict()}

    def keep_stored_reading(self) -> None:
        """Make a run that resumes read and split its data as it did when it began."""
        if self.task.data_schema() is None or (checkpoint := self.folder.read_checkpoint()) is None:
            return
        schema = migration.upgrade_about(checkpoint, self.config, None)["schema"]
        if (history := self._stored_history(schema)) is None:
            cause = f"An earlier release began the run in {self.folder.path}, and split its data in another way."
            raise InputError(f"{cause} Choose another out=DIR.")
        own = self.task.data_history()
        if schema != self.task.data_schema() or (own is not None and not np.array_equal(own.splits, history.splits)):
            seq_len, self.task = self.task.seq_len, self.config.create_task()
            self.task.seq_len = seq_len
            self.task.take_prior(Prior(schema, history=lambda: history))
            for name in ("splits", "objective", "output"):
                vars(self).pop(name, None)

    def history_or_nothing(self) -> History:
        """Return the history of the records that the stored run was trained on. It is empty if the task reads none."""
        if self._history is None:
            self._history = self._stored_history(schema) if (schema := self.task.data_schema()) else History()
        if self._history is None:
            cause = f"An earlier release stored {self.folder.path} without a list of what it was trained on."
            warnings.warn(f"{cause} Without its data as it was, those records cannot be left out.", stacklevel=1)
            self._history = History()
        return self._history

    def check_splits_are_known(self) -> None:
        """Refuse to score a run on its own data where that could mean on its training records."""
        if (schema := self.task.data_schema()) and self.has_its_data() and self._stored_history(schema) is None:
            cause = f"An earlier release read or split the data of {self.folder.path} in another way."
            raise InputError(f"{cause} Its scores are in its result.json. To score new files: zoo eval RUN FILE")

    def _stored_history(self, schema: Schema) -> History | None:
        stored = self.folder.read_config()
        if (self.folder.path / HISTORY).exists() or not migration.lacks_history(stored):
            return self.folder.read_history()
        return migration.rebuild_history(
            [self.config, RunConfig.from_dict(stored)], schema, self._result(), _history_at
        )

    def _result(self) -> Any:
        return self.folder.read_result() if self.folder.is_finished() else None

    def has_its_data(self) -> bool:
        """Test whether the task's data still has the digests that the config recorded."""
        if self.config.data.loaded is None:
            return self.task.fingerprint() == self.config.data.files
        return self.data_digest() == self.config.data

    def data_digest(self) -> DataDigest:
        return DataDigest(self.task.fingerprint(), self.task.loaded_digest(lambda: self.splits))

    def warn_of_other_data(self) -> None:
        if not isinstance(self.folder, HubFolder) and not self.has_its_data():
            cause = f"These are not the data files that {self.folder.path} was trained with."
            if self.task.data_schema() is None:
                warnings.warn(
                    f"{cause} The new files are split anew, so the scores may include training data.", stacklevel=1
                )
            else:
                fix = "To score all other records of a file: zoo eval RUN FILE"
                warnings.warn(
                    f"{cause} A share of the records that it was not trained on is held out. {fix}", stacklevel=1
                )

    def with_config(self, config: RunConfig, out: PathLike | None = None) -> "Run":
        """Return another run on the same task and data."""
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
        return objective_for(self.task, self.examples(1).targets)

    @cached_property
    def accelerator(self) -> PrivateAccelerator:
        return start_accelerator(
            self.config.trainer, has_users_code=bool(self.config.plugins), is_large=bool(self.config.pretrained)
        )

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @cached_property
    def output(self) -> Tensor:
        """Return a tensor shaped like the outputs for one example.

        A built-in head runs on the meta device. Only a user's head, which may read values, really runs.
        """
        has_mask = self.examples(1).mask is not None  # this loads the data, from which the head's size may come
        dim, is_built_in = self.config.model.dim, TASKS.is_built_in(self.config.task.name)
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
        """Return the model that training starts from."""
        model = self.untrained_model()
        if self.base is not None:
            self.transferred = transfer(self.base.model, model)
        return model

    def held_out(self, name: str, most: int | None) -> Split:
        split = self.splits[name]
        assert isinstance(split, Split)
        return split.sample(most)

    def examples(self, most: int) -> Batch:
        """Return a fixed sample of the validation split."""
        return self.held_out("validation", most).whole()

    def targets_per_example(self) -> float:
        """Count the scored targets of an example, on average over a few."""
        batch = self.examples(8)
        return max(float(self.objective.count(batch.targets)) / batch.size, 1)

    def baseline(self, split: Split) -> dict[str, float]:
        """Return the number of examples, and what guessing scores on them."""
        if type(self.task).guessing is Task.guessing:
            score = self.objective.baseline(batch.targets for batch in split.batches())
        else:
            score = self.task.guessing(*split.whole()[:2])
        name = self.objective.primary.baseline
        return {"examples": len(split)} | ({} if score is None else {name: float(score)})


def _history_at(path: str) -> History:
    return Run.open(path).history_or_nothing()


def load(run: PathLike, *, plugins: Plugins | None = None) -> Model:
    """Return the trained model of a run, on the CPU and in eval mode, with `preprocess` and `labels`.

    `run` may also be hf:NAME, for a pretrained model. A run that used plugins needs them named again: opening a run
    never imports code by itself.
    """
    opened = Run.open(run, {"plugins": plugins})
    if opened.model.objective is not None:
        opened.model.to_units = opened.model.objective.to_units
    return opened.model


def open_with_options(path: PathLike, settings: Mapping[str, Any], kind: type[Options]) -> tuple[Options, Run]:
    """Open a run for a command whose own settings are the fields of `kind`."""
    own = parameters_of(kind)
    check_options("key", settings, [*own, *RUN_KEYS])
    options = kind(**complete("", own, {key: value for key, value in settings.items() if key in own}))
    return options, Run.open(path, {key: value for key, value in settings.items() if key not in own})


def open_for_new_files(path: PathLike, settings: Mapping[str, Any]) -> tuple[NewFileOptions, Run]:
    """Open a run for a command that reads new files. The options for reading them are the `task.` settings."""
    own = parameters_of(NewFileOptions)
    check_options("key", settings, [*(f"task.{name}" for name in own), *EVAL_KEYS])
    given = {name: settings[f"task.{name}"] for name in own if f"task.{name}" in settings}
    others = {
        key: value for key, value in settings.items() if key in EVAL_KEYS and key.removeprefix("task.") not in own
    }
    return NewFileOptions(**complete("task", own, given)), Run.open(path, others)


def _stored_config(folder: RunFolder, settings: Mapping[str, Any]) -> RunConfig:
    check_options("key", settings, EVAL_KEYS)
    loaded = load_plugins(settings.get("plugins"))
    stored = folder.read_config()
    stored["trainer"]["device"] = "auto"  # it may have been trained on another machine
    for key in settings.keys() - {"plugins"}:
        section, option = key.split(".")
        stored[section][option] = settings[key]
    _check_plugins(stored, {plugin.sha256 for plugin in loaded})
    return RunConfig.from_dict(stored)


def _check_plugins(stored: Mapping[str, Any], loaded: set[str]) -> None:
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
