"""What `zoo predict` and `zoo embed` do: a row for every record of some files or data in memory, in their order."""

import csv
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.memory import Data
from zoo.data.splits import by_length
from zoo.models.heads import mean_over_positions
from zoo.ops.precision import upcast
from zoo.runs.model import Model
from zoo.runs.run import Run
from zoo.settings.plugins import PathLike, Plugins
from zoo.tasks.base import MAX_BATCH_TOKENS, Task
from zoo.tasks.text import TextTask
from zoo.utils.errors import InputError
from zoo.utils.formatting import not_a_formula
from zoo.utils.io import user_path, writing_atomically

if TYPE_CHECKING:
    import pandas

CHUNK_RECORDS, CHUNK_TOKENS = 2048, 2**20  # that are sorted by length together

Chunk = tuple[list[str], Tensor]  # ids, and a row for each. That of an empty record is NaN


def predict(run: PathLike | Model, /, *data: Data, plugins: Plugins | None = None) -> "pandas.DataFrame":
    """Return a table with `id`, `prediction` and the probabilities, as `zoo predict` writes it.

    Args:
        run: The run's folder, or the model that `zoo.load` returned, which runs on the device that it is on.
        *data: A string or a Path names a file of records, an image or a clip, or a folder of those. A list, a
            DataFrame or an array holds records.
        plugins: The plugins of the run's folder, if it has any.

    Example:
        zoo.predict(zoo.load("runs/rna"), ["ACGT", "GGTA"])
    """
    import pandas

    header, *rows = table(_model_of(run, plugins), data)
    result = pandas.DataFrame(rows, columns=header)
    if len(data) == 1 and isinstance(data[0], pandas.DataFrame | pandas.Series):  # pandas aligns columns by their index
        result.index = data[0].index.set_names([None] * data[0].index.nlevels)
    return result


def embed(run: PathLike | Model, /, *data: Data, plugins: Plugins | None = None) -> np.ndarray:
    """Return the mean of the backbone's output for each record, (records, dim), as `zoo embed` writes it.

    Args:
        run: The run's folder, or the model that `zoo.load` returned, which runs on the device that it is on.
        *data: A string or a Path names a file of records, an image or a clip, or a folder of those. A list, a
            DataFrame or an array holds records.
        plugins: The plugins of the run's folder, if it has any.

    Example:
        zoo.embed("runs/rna", "new.fasta")
    """
    return embeddings(_model_of(run, plugins), data)


def open_model(path: PathLike, settings: Mapping[str, Any]) -> Model:
    """Open a run, and return its model on the run's device."""
    run = Run.open(path, settings)
    run.model.objective = run.objective
    return run.model.to(run.device)


def _model_of(run: PathLike | Model, plugins: Plugins | None) -> Model:
    if isinstance(run, str | os.PathLike):
        return open_model(run, {"plugins": plugins})
    if not isinstance(run, Model):
        raise InputError(f"First give a run's folder, or the model that zoo.load returns, not a {type(run).__name__}.")
    if plugins is not None:
        raise InputError("A loaded model has its plugins already. Give plugins= to zoo.load.")
    return run


def outputs(model: Model, data: Sequence[Data]) -> Iterator[Chunk]:
    """Yield the head's outputs. Targets keep their scaling, which the objective undoes."""

    def unscaled(inputs: Tensor, mask: Tensor | None) -> Tensor:
        return model.read_out(model.features(inputs, mask), mask)

    if isinstance(model.task, TextTask):
        fix = "Use zoo embed or zoo generate, or train a classifier from it with init=."
        raise InputError(f"A run on {model.task_name} predicts tokens, and nothing for a whole record. {fix}")
    return _chunks(model, data, unscaled, (len(model.labels or ()),))


def embeddings(model: Model, data: Sequence[Data]) -> np.ndarray:
    def pooled(inputs: Tensor, mask: Tensor | None) -> Tensor:
        return mean_over_positions(upcast(model.features(inputs, mask)), mask)

    return torch.cat([rows for _, rows in _chunks(model, data, pooled, (model.backbone.dim,))]).numpy()


def table(model: Model, data: Sequence[Data]) -> Iterator[list[Any]]:
    """Yield the header, and then the rows. An empty record has only its id."""
    if model.objective is None:
        raise InputError("This model's checkpoint does not say what its outputs mean. Give the run's folder instead.")
    for number, (ids, values) in enumerate(outputs(model, data)):
        if values.ndim > 2:
            raise InputError("This run predicts at every position, which fits no table. Use zoo.load.")
        names, columns = zip(*model.objective.columns(values.nan_to_num(), model.labels), strict=True)
        if number == 0:
            yield ["id", names[0], *(f"class {name}" if name in ("id", "prediction") else name for name in names[1:])]
        are_empty = values.isnan().reshape(len(ids), -1).all(1).tolist()
        for name, is_empty, cells in zip(ids, are_empty, zip(*columns, strict=True), strict=True):
            yield [name, *([None] * len(cells) if is_empty else cells)]


def write_table(model: Model, files: Sequence[PathLike], out: Path) -> int:
    """As CSV, with a byte-order mark, by which spreadsheets know UTF-8. Returns the number of records."""
    _check_may_write(out, ".csv", files, lambda start: start.removeprefix(b"\xef\xbb\xbf").startswith(b"id,prediction"))
    with writing_atomically(out) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="", write_through=True)
        writer, count = csv.writer(text), -1
        for row in table(model, files):
            writer.writerow(f"{cell:.8g}" if isinstance(cell, float) else not_a_formula(cell) for cell in row)
            count += 1
        text.detach()
    return count


def write_embeddings(model: Model, files: Sequence[PathLike], out: Path) -> tuple[int, ...]:
    dim = model.backbone.dim
    _check_may_write(out, ".npy", files, lambda start: b"'<f4'" in start and f", {dim}), ".encode() in start)
    vectors = embeddings(model, files)
    with writing_atomically(out) as stream:
        np.save(stream, vectors)
    return vectors.shape


def _check_may_write(out: Path, suffix: str, files: Sequence[PathLike], is_ours: Callable[[bytes], bool]) -> None:
    """Only an earlier output is replaced."""
    if out.suffix.lower() != suffix or out.is_dir():
        raise InputError(f"out= must name a {suffix} file, not {out}.")
    if out.exists():
        with out.open("rb") as stream:
            start = stream.read(128)
        is_input = any(user_path(file).exists() and out.samefile(user_path(file)) for file in files)
        if is_input or (start and not is_ours(start)):
            raise InputError(f"{out} holds other data, and would be overwritten. Choose another out=.")
    out.parent.mkdir(parents=True, exist_ok=True)


@torch.no_grad()
def _chunks(
    model: Model, data: Sequence[Data], compute: Callable[[Tensor, Tensor | None], Tensor], shape: tuple[int, ...]
) -> Iterator[Chunk]:
    task, device, empty, total = model.task, model.device, [], 0
    for chunk in _records(task, data):
        filled = [place for place, (_, record) in enumerate(chunk) if record is not None]
        rows: list[Tensor | None] = [None] * len(chunk)
        for batch in by_length(torch.tensor([task._length(chunk[place][1]) for place in filled]), MAX_BATCH_TOKENS):
            places = [filled[index] for index in batch.tolist()]
            inputs, mask = task._collate([chunk[place][1] for place in places])
            with _in_eval_mode(model):
                results = upcast(compute(inputs.to(device), None if mask is None else mask.to(device))).cpu()
            for place, result in zip(places, results, strict=True):
                rows[place] = result
        empty += [name for name, record in chunk if record is None]
        total += len(chunk)
        yield [name for name, _ in chunk], torch.stack([torch.full(shape, torch.nan) if r is None else r for r in rows])
    if not total:
        raise InputError("The files have no records." if data else "Name at least one file, or give some records.")
    if empty:
        warnings.warn(f"Left blank, for lack of an input: {len(empty):,}, such as {empty[0]}.", stacklevel=1)


@contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    """Turn dropout off in a model that its user is training, and on again afterwards."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _records(task: Task, data: Sequence[Data]) -> Iterator[list[tuple[str, Any]]]:
    chunk, tokens = [], 0
    for source in data:
        for name, record in task._read_records(source):
            chunk.append((name, record))
            tokens += 0 if record is None else task._length(record)
            if len(chunk) == CHUNK_RECORDS or tokens >= CHUNK_TOKENS:
                yield chunk
                chunk, tokens = [], 0
    if chunk:
        yield chunk
