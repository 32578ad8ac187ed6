"""What `zoo predict` and `zoo embed` do: a row for every record of some files or data in memory, in their order."""

import csv
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.analysis.output_files import writing_output
from zoo.data.sources.memory import Data
from zoo.data.splits import by_length
from zoo.models.heads import mean_over_positions
from zoo.ops.precision import upcast
from zoo.runs.model import Model
from zoo.runs.run import open_for_new_files
from zoo.scoring.objectives import Objective
from zoo.settings.options import complete
from zoo.settings.plugins import PathLike, Plugins
from zoo.tasks.reading import MAX_BATCH_TOKENS, NewFileOptions, Reader, reader_of
from zoo.utils.errors import InputError
from zoo.utils.formatting import not_a_formula
from zoo.utils.registry import parameters_of

if TYPE_CHECKING:
    import pandas

CHUNK_RECORDS, CHUNK_TOKENS = 2048, 2**20  # that are sorted by length together

Chunk = tuple[list[str], list[Tensor | None]]  # ids, and the output for each. That of a blank record is None


class Predictor(NamedTuple):
    """A model, and how it reads new records."""

    model: Model
    reader: Reader

    @property
    def objective(self) -> Objective:
        if self.model.objective is None:
            raise InputError(
                "This model's checkpoint does not say what its outputs mean. Give the run's folder instead."
            )
        return self.model.objective


def predict(
    run: PathLike | Model, /, *data: Data, task: Mapping[str, Any] | None = None, plugins: Plugins | None = None
) -> "pandas.DataFrame":
    """Return a table with `id`, `prediction` and the probabilities, as `zoo predict` writes it.

    Args:
        run: The run's folder, or the model that `zoo.load` returned, which runs on the device that it is on.
        *data: A string or a Path names a file of records, an image or a clip, or a folder of those. A list, a
            DataFrame or an array holds records.
        task: How the data differs from that of training, such as `{"input": "dna"}` or `{"encoding": "cp1252"}`.
        plugins: The plugins of the run's folder, if it has any.

    Example:
        zoo.predict(zoo.load("runs/rna"), ["ACGT", "GGTA"])
    """
    import pandas

    header, *rows = table(_predictor(run, task, plugins), data)
    result = pandas.DataFrame(rows, columns=header)
    is_framed = len(data) == 1 and isinstance(data[0], pandas.DataFrame | pandas.Series)
    if is_framed and len(data[0]) == len(result):  # pandas aligns columns by their index
        result.index = data[0].index.set_names([None] * data[0].index.nlevels)
    return result


def embed(
    run: PathLike | Model, /, *data: Data, task: Mapping[str, Any] | None = None, plugins: Plugins | None = None
) -> np.ndarray:
    """Return the mean of the backbone's output for each record, (records, dim), as `zoo embed` writes it.

    Args:
        run: The run's folder, or the model that `zoo.load` returned, which runs on the device that it is on.
        *data: A string or a Path names a file of records, an image or a clip, or a folder of those. A list, a
            DataFrame or an array holds records.
        task: How the data differs from that of training, such as `{"input": "dna"}` or `{"encoding": "cp1252"}`.
        plugins: The plugins of the run's folder, if it has any.

    Example:
        zoo.embed("runs/rna", "new.fasta")
    """
    return embeddings(_predictor(run, task, plugins), data)


def open_predictor(path: PathLike, settings: Mapping[str, Any]) -> Predictor:
    """Open a run, with its model on the run's device."""
    options, run = open_for_new_files(path, settings)
    run.model.objective = run.objective
    return Predictor(run.model.to(run.device), reader_of(run.task, options))


def _predictor(run: PathLike | Model, task: Mapping[str, Any] | None, plugins: Plugins | None) -> Predictor:
    if isinstance(run, str | os.PathLike):
        return open_predictor(run, {"plugins": plugins} | {f"task.{key}": value for key, value in (task or {}).items()})
    if not isinstance(run, Model):
        raise InputError(f"First give a run's folder, or the model that zoo.load returns, not a {type(run).__name__}.")
    if plugins is not None:
        raise InputError("A loaded model has its plugins already. Give plugins= to zoo.load.")
    options = NewFileOptions(**complete("task", parameters_of(NewFileOptions), task)) if task else None
    return Predictor(run, reader_of(run.task, options))


def outputs(predictor: Predictor, data: Sequence[Data]) -> Iterator[Chunk]:
    """Yield the head's outputs. Targets keep their scaling, which the objective undoes."""
    model, schema = predictor.model, predictor.model.task.data_schema()

    def unscaled(inputs: Tensor, mask: Tensor | None) -> Tensor:
        return model.read_out(model.features(inputs, mask), mask)

    if schema is not None and schema.targets is None:
        fix = "Use zoo embed, or train a classifier from it with init=."
        raise InputError(f"A run on {model.task_name} has no labels to predict. {fix}")
    return _chunks(predictor, data, unscaled)


def embeddings(predictor: Predictor, data: Sequence[Data]) -> np.ndarray:
    def pooled(inputs: Tensor, mask: Tensor | None) -> Tensor:
        return mean_over_positions(upcast(predictor.model.features(inputs, mask)), mask)

    blank = torch.full((predictor.model.backbone.dim,), torch.nan)
    return torch.cat([_stacked(rows, blank) for _, rows in _chunks(predictor, data, pooled)]).numpy()


def table(predictor: Predictor, data: Sequence[Data]) -> Iterator[list[Any]]:
    """Yield the header, and then the rows. A blank record has only its id."""
    objective, labels = predictor.objective, predictor.model.labels
    for number, (ids, rows) in enumerate(outputs(predictor, data)):
        first = next((row for row in rows if row is not None), torch.zeros(len(labels or [0])))
        if first.ndim > 1:
            columns = [
                ("prediction", [row if row is None else " ".join(objective.by_position(row, labels)) for row in rows])
            ]
        else:
            columns = objective.columns(_stacked(rows, torch.zeros_like(first)), labels)
        names, values = zip(*columns, strict=True)
        if number == 0:
            yield ["id", names[0], *(f"class {name}" if name in ("id", "prediction") else name for name in names[1:])]
        for name, row, cells in zip(ids, rows, zip(*values, strict=True), strict=True):
            yield [name, *([None] * len(cells) if row is None else cells)]


def in_words(predictor: Predictor, data: Sequence[Data]) -> Iterator[list[str]]:
    """Yield the id of each record, and its prediction as a terminal shows it."""
    objective, labels = predictor.objective, predictor.model.labels
    for ids, rows in outputs(predictor, data):
        for name, row in zip(ids, rows, strict=True):
            if row is None:
                yield [name]
            else:
                yield [
                    name,
                    *(
                        [" ".join(objective.by_position(row, labels))]
                        if row.ndim > 1
                        else objective.describe(row, labels)
                    ),
                ]


def write_table(predictor: Predictor, files: Sequence[PathLike], out: Path) -> int:
    """Write CSV, with a byte-order mark, by which spreadsheets know UTF-8. Returns the number of records."""
    with writing_output(out, ".csv", files) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="", write_through=True)
        writer, count, form = csv.writer(text), -1, f".{predictor.objective.digits}g"
        for row in table(predictor, files):
            writer.writerow(format(cell, form) if isinstance(cell, float) else not_a_formula(cell) for cell in row)
            count += 1
        text.detach()
    return count


def write_embeddings(predictor: Predictor, files: Sequence[PathLike], out: Path) -> tuple[int, ...]:
    with writing_output(out, ".npy", files) as stream:
        np.save(stream, vectors := embeddings(predictor, files))
    return vectors.shape


@torch.no_grad()
def _chunks(
    predictor: Predictor, data: Sequence[Data], compute: Callable[[Tensor, Tensor | None], Tensor]
) -> Iterator[Chunk]:
    (model, reader), device, total = predictor, predictor.model.device, 0
    empty, not_finite = [], []
    for chunk in _records(reader, data):
        filled = [place for place, (_, record) in enumerate(chunk) if record is not None]
        rows: list[Tensor | None] = [None] * len(chunk)
        for batch in by_length(torch.tensor([reader.length(chunk[place][1]) for place in filled]), MAX_BATCH_TOKENS):
            places = [filled[index] for index in batch.tolist()]
            inputs, mask = reader.collate([chunk[place][1] for place in places])
            with _in_eval_mode(model):
                results = upcast(compute(inputs.to(device), None if mask is None else mask.to(device))).cpu()
            own = list(results)
            if mask is not None and results.ndim > 2 and results.shape[:2] == mask.shape:  # an output at each position
                own = [row[real] for row, real in zip(results, mask, strict=True)]
            are_finite = results.isfinite().reshape(len(results), -1).all(1).tolist()
            for place, result, is_finite in zip(places, own, are_finite, strict=True):
                rows[place] = result if is_finite else None
        empty += [name for name, record in chunk if record is None]
        not_finite += [chunk[place][0] for place in filled if rows[place] is None]
        total += len(chunk)
        yield [name for name, _ in chunk], rows
    if not total:
        raise InputError("The files have no records." if data else "Name at least one file, or give some records.")
    if empty:
        warnings.warn(f"Left blank, for lack of an input: {len(empty):,}, such as {empty[0]}.", stacklevel=1)
    if not_finite:
        cause = "since the result is not finite, as for values far beyond those of training"
        warnings.warn(f"Left blank, {cause}: {len(not_finite):,}, such as {not_finite[0]}.", stacklevel=1)


def _stacked(rows: Sequence[Tensor | None], blank: Tensor) -> Tensor:
    return torch.stack([blank if row is None else row for row in rows])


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


def _records(reader: Reader, data: Sequence[Data]) -> Iterator[list[tuple[str, Any]]]:
    chunk, tokens = [], 0
    for source in data:
        for name, record in reader.records(source):
            chunk.append((name, record))
            tokens += 0 if record is None else reader.length(record)
            if len(chunk) == CHUNK_RECORDS or tokens >= CHUNK_TOKENS:
                yield chunk
                chunk, tokens = [], 0
    if chunk:
        yield chunk
