"""Read and write the files of a run. `result.json` is written last, and marks the run as finished.

A run that is being extended keeps its earlier result and weights until it has new ones.
"""

import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import yaml
from torch import Tensor

from zoo.data.splitting.history import History
from zoo.runs.migration import differences, earlier_name, upgrade_config
from zoo.settings.identity import digest, identity
from zoo.settings.schema import FORMAT, RunConfig
from zoo.utils.errors import InputError
from zoo.utils.io import PARTIAL, read_text, write_atomically

CONFIG, METRICS, WEIGHTS = "config.yaml", "metrics.jsonl", "model.safetensors"
CHECKPOINT, RESULT, HISTORY, LOCK = "checkpoint.pt", "result.json", "history.safetensors", ".lock"
FIRST_STAGE = "first-stage"  # of a conversion: a run within the run
TRAINING_STATE = (
    "model",
    "average",
    "best",
    "optimizer",
    "scaler",
    "progress",
)  # the rest of a checkpoint describes it


@dataclass(frozen=True, kw_only=True)
class Result:
    """A Result holds the content of `result.json`.

    The scores of a split have `loss`, and for classes also `accuracy` and `guessing`, which go from 0 to 1.
    """

    path: Path
    mixer: str
    task: str
    seed: int
    params: int
    state_bytes: int | None = None  # what the model must keep, in float32, to go on after one example
    steps: int
    seconds: float
    validation: dict[str, float]
    test: dict[str, float]
    reached_target: bool | None  # None without a target
    levelled_off: bool | None = None  # None without `trainer.patience`
    device: str
    hardware: str = ""  # on which the run ended
    threads: int | None = None  # only on a CPU, where their number decides the order of sums
    best_step: int | None = None  # whose weights were kept, with `trainer.keep=best`
    details: dict[str, dict[str, float]] = field(default_factory=dict)  # test scores by class, target or property
    ess: dict[str, Any] = field(default_factory=dict)  # a brief audit, by direction, with a "note"


class LaterFormatError(InputError):
    pass


class BusyError(InputError):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def reference(self) -> str:
        """Return the absolute path, which names this run from any other folder."""
        return str(self.path.resolve())

    def is_finished(self) -> bool:
        return (self.path / RESULT).exists()

    def has_finished(self, config: RunConfig) -> bool:
        """Test whether the run is finished, and `config` asks for no more steps of it."""
        if not self.is_finished():
            return False
        result = self.read_result()
        return bool(result.steps >= config.trainer.max_steps or result.reached_target or result.levelled_off)

    def check_steps(self, config: RunConfig) -> None:
        """Refuse a `max_steps` to which the run in this folder cannot be taken."""
        if config.trainer.schedule != "constant":
            return
        if self.has_finished(config):
            taken = self.read_result().steps
        elif checkpoint := self.read_checkpoint():
            taken = checkpoint["progress"]["step"]
        elif self.is_finished():
            raise InputError(f"The run in {self.path} cannot go on without its {CHECKPOINT}. Choose another out=DIR.")
        else:
            return
        if taken > config.trainer.max_steps:
            raise InputError(
                f"The run in {self.path} has taken {taken:,} steps, which is more than trainer.max_steps. "
                "Raise trainer.max_steps, or choose another out=DIR."
            )

    def check_holds_no_other(self, config: RunConfig) -> None:
        if (self.path / CONFIG).exists() and (changes := differences(self.read_config(), config.to_dict())):
            raise InputError(f"{self.path} holds another run: {'; '.join(changes)}. Choose another out=DIR.")
        self.check_is_run_or_empty()

    def check_is_run_or_empty(self) -> None:
        is_empty = not self.path.exists() or (self.path.is_dir() and all(map(_is_clutter, self.path.iterdir())))
        if not is_empty and not (self.path / CONFIG).exists():
            raise InputError(f"{self.path} exists, and is not a run or an empty folder. Choose another out=DIR.")

    @contextmanager
    def claim(self, config: RunConfig, history: History | None = None) -> Iterator[None]:
        """Lock the folder, so that only this process writes to it. The system drops the lock if the process dies."""
        lock = filelock.FileLock(self.path / LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise BusyError(
                f"Another process is training in {self.path}. Wait for it, or choose another out=DIR."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another out=DIR.") from error
        try:
            self.check_holds_no_other(config)
            self.check_steps(config)
            if not self.has_finished(config):
                for abandoned in self.path.glob(f".*{PARTIAL}"):  # by a process that was killed
                    abandoned.unlink()
                if history is not None:
                    self._write(HISTORY, safetensors.numpy.save(asdict(history), {"format": str(FORMAT)}))
                self._write(CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
            yield
        finally:
            lock.release()

    def read_config(self) -> dict[str, Any]:
        if not (self.path / CONFIG).exists():
            cause = f"has no {CONFIG}" if self.path.exists() else "does not exist"
            pretrained = f" For a pretrained model, write hf:{self.path}" * (self.path / "config.json").exists()
            raise InputError(f"{self.path} is not a run folder: it {cause}. Name one that zoo train wrote.{pretrained}")
        with self._reading(CONFIG) as file:
            stored = _check_format(file, yaml.safe_load(read_text(file)))
            identity(stored)  # walks every section, so that damage is met here
            return upgrade_config(stored)

    def read_history(self) -> History:
        with self._reading(HISTORY) as file:
            return History(**safetensors.numpy.load_file(file))

    def read_result(self) -> Result:
        with self._reading(RESULT) as file:
            stored = _check_format(file, json.loads(read_text(file)))
            return Result(path=self.path, **{f.name: stored[f.name] for f in fields(Result) if f.name in stored})

    def write_result(self, result: Result) -> None:
        stored = {"format": FORMAT} | {key: value for key, value in asdict(result).items() if key != "path"}
        self._write(RESULT, json.dumps(stored, indent=2) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        with self._reading(METRICS) as file:
            return [_check_format(file, json.loads(line)) for line in read_text(file).splitlines() if line.strip()]

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._write(METRICS, "".join(json.dumps({"format": FORMAT, **row}) + "\n" for row in rows))

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not (self.path / CHECKPOINT).exists():
            return None
        with self._reading(CHECKPOINT, "Delete it to train this run from the start.") as file:
            with zipfile.ZipFile(file) as archive:
                if member := archive.testzip():  # torch does not look at the checksums
                    raise zipfile.BadZipFile(member)
            return _check_format(file, torch.load(file, map_location="cpu", weights_only=True))

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        torch.save({"format": FORMAT, **state}, content)
        self._write(CHECKPOINT, content.getvalue())

    def read_weights(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the final weights, or else the checkpoint's, and the labels, schema and so on that go with them."""
        if not (self.path / WEIGHTS).exists() and (checkpoint := self.read_checkpoint()):
            step = checkpoint["progress"]["step"]
            warnings.warn(f"{self.path} has no final weights. Using its checkpoint of step {step}.", stacklevel=1)
            about = {key: value for key, value in checkpoint.items() if key not in TRAINING_STATE}
            return checkpoint.get("best") or checkpoint["average"], about
        with self._reading(WEIGHTS) as file, safetensors.safe_open(file, "pt") as stored:
            about = _check_format(file, json.loads(stored.metadata()["zoo"]))
            return {name: stored.get_tensor(name) for name in stored.keys()}, about  # noqa: SIM118

    def write_weights(self, weights: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
        copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}  # unties them
        self._write(WEIGHTS, safetensors.torch.save(copies, {"zoo": json.dumps({"format": FORMAT, **about})}))

    def _write(self, name: str, content: str | bytes) -> None:
        write_atomically(self.path / name, content)

    @contextmanager
    def _reading(self, name: str, fix: str = "Restore it, or train into a new folder.") -> Iterator[Path]:
        file = self.path / name
        try:
            yield file
        except LaterFormatError:
            raise
        except _DAMAGE as error:
            state = f"damaged{_cause(error)}" if file.exists() else "missing"
            raise InputError(f"{file} is {state}. {fix}") from error


def folder_in(parent: Path, config: RunConfig) -> Path:
    """Return the default folder of a run. If a different run has that name already, the name gets a longer digest."""
    name = earlier_name(config) if config.plugins and (parent / earlier_name(config)).exists() else config.name
    folder, wanted = RunFolder(parent / name), config.to_dict()
    longer = parent / f"{config.name}-{digest(wanted)}"
    if longer.exists() or ((folder.path / CONFIG).exists() and differences(folder.read_config(), wanted)):
        return longer
    return folder.path


class FollowedFolder(RunFolder):
    """A FollowedFolder is the run's folder for the processes other than the main one. It reads, and never writes."""

    @contextmanager
    def claim(self, config: RunConfig, history: History | None = None) -> Iterator[None]:
        yield

    def _write(self, name: str, content: str | bytes) -> None:
        pass


_DAMAGE = (
    *(AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, safetensors.SafetensorError, yaml.YAMLError, zipfile.BadZipFile),
)


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f" at line {error.problem_mark.line + 1}"
    if isinstance(error, json.JSONDecodeError):
        return f" at line {error.lineno}"
    return f": it lacks {error}" if isinstance(error, KeyError) else ""


def _check_format(file: Path, stored: dict[str, Any]) -> dict[str, Any]:
    if int(stored["format"]) > FORMAT:
        raise LaterFormatError(
            f"{file} has format {stored['format']}, and this release reads up to {FORMAT}. Upgrade mixer-zoo."
        )
    return stored


def _is_clutter(file: Path) -> bool:
    return file.name in (LOCK, HISTORY, FIRST_STAGE, ".DS_Store", "Thumbs.db", "desktop.ini") or file.match(
        f".*{PARTIAL}"
    )
