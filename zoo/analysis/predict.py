"""Carry out `zoo predict` and `zoo embed`, which give a row for each record of files or data in memory, in order."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.analysis.batched import in_chunks, one_by_one
from zoo.analysis.output_files import write_csv, writing_output
from zoo.analysis.tagging import tagged_rows, window_starts
from zoo.data.codecs.tags import Tags
from zoo.data.sources.memory import Data
from zoo.models.heads import mean_over_positions
from zoo.models.strands import Compute
from zoo.ops.precision import upcast
from zoo.runs.model import Model
from zoo.runs.run import open_for_new_files
from zoo.scoring.objectives import Objective
from zoo.settings.options import complete
from zoo.settings.plugins import PathLike, Plugins
from zoo.tasks.reading import NewFileOptions, Reader, SchemaReader, reader_of
from zoo.utils.errors import InputError
from zoo.utils.registry import parameters_of

if TYPE_CHECKING:
    import pandas

Chunk = tuple[list[str], list[Tensor | None]]  # ids, and the output for each. That of a blank record is None


class Predictor(NamedTuple):
    """A Predictor pairs a model with the reader of its new records."""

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

    if schema is not None and schema.targets is None:
        fix = "Use zoo embed, or train a classifier from it with init=."
        raise InputError(f"A run on {model.task_name} has no labels to predict. {fix}")
    return _chunks(predictor, data, model.outputs)


def embeddings(predictor: Predictor, data: Sequence[Data]) -> np.ndarray:
    def pooled(inputs: Tensor, mask: Tensor | None) -> Tensor:
        return mean_over_positions(upcast(predictor.model.features(inputs, mask)), mask)

    blank = torch.full((predictor.model.backbone.dim,), torch.nan)
    compute = partial(predictor.model.on_both_strands, pooled)
    if window := getattr(predictor.model.objective, "window", None):
        return _stacked(list(_means_of_windows(predictor, data, compute, window)), blank).numpy()
    return torch.cat([_stacked(rows, blank) for _, rows in _chunks(predictor, data, compute)]).numpy()


def table(predictor: Predictor, data: Sequence[Data]) -> Iterator[list[Any]]:
    """Yield the header, and then the rows. A blank record has only its id."""
    objective, labels = predictor.objective, predictor.model.labels
    if isinstance(objective, Tags):
        yield from chain([["id", "prediction"]], _tags(predictor, objective, data))
        return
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
    if isinstance(objective, Tags):
        yield from ([name, tags or ""] for name, tags in _tags(predictor, objective, data))
        return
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
    return write_csv(table(predictor, files), out, files, predictor.objective.digits)


def write_embeddings(predictor: Predictor, files: Sequence[PathLike], out: Path) -> tuple[int, ...]:
    with writing_output(out, ".npy", files) as stream:
        np.save(stream, vectors := embeddings(predictor, files))
    return vectors.shape


def _tags(predictor: Predictor, tags: Tags, data: Sequence[Data]) -> Iterator[list[Any]]:
    """Yield the id of each record, and its tags in a line."""
    (model, reader), blanks = predictor, _Blanks()
    assert isinstance(reader, SchemaReader)
    for name, probs in tagged_rows(model, reader.schema.inputs, tags, chain.from_iterable(map(reader.rows, data))):
        kept = blanks.checked(name, probs)
        yield [name, None if kept is None else tags.in_a_line(kept.argmax(1).tolist())]
    blanks.report(data)


def _chunks(predictor: Predictor, data: Sequence[Data], compute: Compute) -> Iterator[Chunk]:
    (model, reader), blanks = predictor, _Blanks()

    def records() -> Iterator[tuple[str, Any]]:
        for name, record in chain.from_iterable(map(reader.records, data)):
            if model.pretrained and record is not None:
                model.backbone.check_length(reader.length(record), what=f"The record {name!r}")
            yield name, record

    for chunk in in_chunks(model, compute, reader, records()):
        yield [name for name, _ in chunk], [blanks.checked(name, row) for name, row in chunk]
    blanks.report(data)


def _means_of_windows(
    predictor: Predictor, data: Sequence[Data], compute: Compute, size: int
) -> Iterator[Tensor | None]:
    (model, reader), blanks = predictor, _Blanks()
    windows = (
        ((number, name), None if array is None else array[start : start + size])
        for number, (name, array) in enumerate(chain.from_iterable(map(reader.records, data)))
        for start in window_starts(0 if array is None else len(array), size)
    )
    for (_, name), own in groupby(one_by_one(model, compute, reader, windows), key=lambda pair: pair[0]):
        vectors = [vector for _, vector in own]
        yield blanks.checked(name, None if vectors[0] is None else torch.stack(vectors).double().mean(0).float())
    blanks.report(data)


class _Blanks:
    """_Blanks collects the ids of the records that get no result."""

    def __init__(self) -> None:
        self.total, self.empty, self.not_finite = 0, list[str](), list[str]()

    def checked(self, name: str, result: Any) -> Any:
        """Return a record's result, or None if it has none that is finite."""
        self.total += 1
        if result is not None and np.isfinite(np.asarray(result)).all():
            return result
        (self.empty if result is None else self.not_finite).append(name)
        return None

    def report(self, data: Sequence[Data]) -> None:
        if not self.total:
            raise InputError("The files have no records." if data else "Name at least one file, or give some records.")
        far = "since the result is not finite, as for values far beyond those of training"
        for cause, names in (("for lack of an input", self.empty), (far, self.not_finite)):
            if names:
                warnings.warn(f"Left blank, {cause}: {len(names):,}, such as {names[0]}.", stacklevel=1)


def _stacked(rows: Sequence[Tensor | None], blank: Tensor) -> Tensor:
    return torch.stack([blank if row is None else row for row in rows])
