"""Read new records to predict: by the run's schema, or by the `read` method of a user's task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from zoo.data.codecs.base import MAX_LENGTH
from zoo.data.codecs.series import Series
from zoo.data.schema.schema import ROLES, Roles, Schema
from zoo.data.sources.memory import Data, is_file
from zoo.data.sources.rows import ReadOptions, Row
from zoo.data.unlabelled import new_records, new_rows
from zoo.tasks.base import Task
from zoo.tasks.files import read_options
from zoo.utils.errors import InputError
from zoo.utils.io import user_path

MAX_BATCH_TOKENS = 2**14  # of predictions


@dataclass(frozen=True, kw_only=True)
class NewFileOptions:
    """NewFileOptions holds the options of `task` that say how new files differ from the training data."""

    format: str | None = None
    encoding: str | None = None
    header: bool | None = None
    input: str | list[str] | None = None
    target: str | list[str] | None = None
    scored: str | None = None
    id: str | list[str] | None = None
    time: str | None = None
    group: str | None = None
    ignore: str | list[str] | None = None
    max_length: int | None = None
    channels_first: bool | None = None
    reference: Path | None = None
    annotation: Path | None = None
    features: str | list[str] | None = None

    def reading(self, task: Task) -> ReadOptions:
        own = replace(
            read_options(self.format, self.encoding, self.header), reference=self.reference, annotation=self.annotation
        )
        return task.for_new_files(own.with_features(self.features))

    def applied_to(self, schema: Schema) -> Schema:
        """Return the schema under the names of the new files' columns."""
        asked, inputs = Roles.named(**{role: getattr(self, role, None) for role in ROLES}), schema.inputs
        for role in ("input", "target"):
            own, trained = len(getattr(asked, role)), len(getattr(schema.roles, role))
            if own not in (0, trained) and (role == "target" or not isinstance(inputs, Series)):
                raise InputError(f"task.{role} names {own} columns, and the run was trained with {trained}.")
        kept = {
            role: tuple(name for name in getattr(schema.roles, role) if name not in asked.columns) for role in ROLES
        }
        roles: dict[str, Any] = {role: getattr(asked, role) or kept[role] for role in ROLES}
        roles["ignore"] = asked.ignore + kept["ignore"]
        if not roles["input"]:
            raise InputError(f"{schema.roles.input[0]} is the run's input. Name another as task.input.")
        if self.max_length is not None:
            if schema.targets and schema.targets.is_by_position:
                raise InputError("A run with task=tag reads whole records. Leave task.max_length out.")
            if not 0 < self.max_length <= MAX_LENGTH:
                raise InputError(f"task.max_length must be from 1 to {MAX_LENGTH:,}.")
            inputs = replace(inputs, max_length=self.max_length)
        if self.channels_first is not None and isinstance(inputs, Series):
            inputs = replace(inputs, channels_first=self.channels_first)
        takes_more_steps = schema.roles.takes_more_steps and not asked.input
        return replace(schema, roles=Roles(**roles, takes_more_steps=takes_more_steps), inputs=inputs)


class Reader(Protocol):
    def records(self, data: Data) -> Iterator[tuple[str, Any]]:
        """Yield the id and the input of each record of a file, or of data in memory. An empty record has None."""

    def length(self, record: Any) -> int:
        """Return the number of tokens."""

    def collate(self, records: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """Return a batch of those inputs, and its mask."""


def reader_of(task: Task, options: NewFileOptions | None = None) -> Reader:
    if (schema := task.data_schema()) is not None:
        options = options or NewFileOptions()
        return SchemaReader(options.applied_to(schema), options.reading(task))
    if options not in (None, NewFileOptions()):
        raise InputError("This run's task reads files by itself, and takes no options for them.")
    return _ByTask(task)


@dataclass(frozen=True)
class SchemaReader:
    """A SchemaReader reads new records as the run read its training records."""

    schema: Schema
    options: ReadOptions

    def records(self, data: Data) -> Iterator[tuple[str, np.ndarray | None]]:
        return new_records(data, self.schema, self.options)

    def rows(self, data: Data) -> Iterator[tuple[str, Row, Roles]]:
        return new_rows(data, self.schema, self.options)

    def length(self, record: np.ndarray) -> int:
        return self.schema.inputs.length(record)

    def collate(self, records: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        return self.schema.inputs.collate(records)


@dataclass(frozen=True)
class _ByTask:
    task: Task

    def records(self, data: Data) -> Iterator[tuple[str, Any]]:
        if not is_file(data):
            fix = "Name files, or call the model that zoo.load returns on a tensor."
            raise InputError(f"This run's task reads no records from a {type(data).__name__}. {fix}")
        file = user_path(data)
        yield str(file), self.task.read(file)

    def length(self, record: Any) -> int:
        return MAX_BATCH_TOKENS  # a user's inputs go one at a time, since they may differ in shape

    def collate(self, records: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        if isinstance(records[0], Tensor):
            return torch.stack(list(records)), None
        inputs, masks = zip(*records, strict=True)
        return torch.stack(inputs), torch.stack(masks)
