"""What the tasks on labelled records share: from files to splits, and from a kind of input to its encoder."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.columns import Columns, Table
from zoo.data.decode import KINDS as KINDS_OF_FILES
from zoo.data.formats import READERS
from zoo.data.holdout import TEST, TRAIN, VALIDATION
from zoo.data.inputs import KINDS, RATE, Audio, Image, Inputs, Series, Text
from zoo.data.memory import Data
from zoo.data.records import Records
from zoo.data.rows import plain_name
from zoo.data.sources import Source, joint_fingerprint
from zoo.data.splits import SPLITS, Split
from zoo.data.targets import Classes, Numbers
from zoo.data.unlabelled import encoded_records, input_columns
from zoo.models.encoders import PatchEncoder, SeriesEncoder, TextEncoder, WaveEncoder
from zoo.models.heads import MeanHead
from zoo.tasks.base import Splits, Task
from zoo.tasks.objectives import Objective
from zoo.tasks.reports import Labelling, MultiLabelling, ScaledRegression
from zoo.utils.errors import InputError


class RecordTask(Task):
    """One prediction for each record. Mixers run in both directions, and the head reads the mean over positions."""

    causal = False
    is_regression = False
    is_speech_commands = False
    by_folders = True
    most_validation = 2**62
    ngrams: Sequence[int] = ()
    token_dropout = 0.0

    # What the data decides. A run stores these, and then reads any other data in the same way.
    columns: Columns | None = None
    inputs: Inputs | None = None
    targets: Classes | Numbers | None = None

    @abstractmethod
    def _find_sources(self) -> list[Source]: ...

    @abstractmethod
    def _choose(self, table: Table) -> tuple[Columns, Inputs]:
        """The columns and the kind of input, from a sample of the rows."""

    def _only(self) -> list[str] | None:
        """The classes to read, in lower case, where the user has named some."""
        return None

    def _kept_classes(self, present: list[str]) -> list[str]:
        return present

    def encoder(self, dim: int) -> nn.Module:
        match self.inputs:
            case Text() as text:
                return TextEncoder(dim, text.vocab, () if text.tokenizer else self.ngrams, self.token_dropout)
            case Series() as series:
                return SeriesEncoder(dim, series.channels)
            case Image() as image:
                return PatchEncoder(dim, image.size, image.patch)
            case Audio() as audio:
                return WaveEncoder(dim, audio.stride, RATE)
        raise AssertionError("The data has not been loaded.")

    def head(self, dim: int) -> nn.Module:
        assert self.labels is not None
        return MeanHead(dim, len(self.labels))

    def fingerprint(self) -> str | None:
        return joint_fingerprint(self._sources)

    def load(self, seed: int) -> Splits:
        return self._splits

    def _state(self) -> dict[str, Any]:
        assert self.columns is not None
        assert self.inputs is not None
        assert self.targets is not None
        kinds: dict[str, Any] = {"columns": self.columns, "inputs": self.inputs, "targets": self.targets}
        return {"kind": type(self.inputs).__name__} | {name: asdict(value) for name, value in kinds.items()}

    def _restore(self, state: Mapping[str, Any] | None) -> None:
        if state is None:  # release 0.1 stored only the labels, and its splits knew no twins or folder groups
            self.targets, self.by_folders = Classes(names=self.labels or []), False
        else:
            self.columns, self.inputs = Columns(**state["columns"]), KINDS[state["kind"]](**state["inputs"])
            self.targets = (Numbers if self.is_regression else Classes)(**state["targets"])
        self._objective = _objective_of(self.targets)

    def _notes(self) -> Iterator[str]:
        assert self.columns is not None
        assert self.inputs is not None
        if tables := [file.name for own in self._records.tables.values() for file in own]:
            yield f"Files: {_some(tables)}"
        reading = f"Input: {_some(self.columns.inputs)}, as {self.inputs.describe()}"
        reading += f". Target: {_some(self.columns.targets)}"
        if isinstance(self.targets, Classes) and self.targets.is_multilabel:
            reading += ", with any number of labels"
        extras = {"Splits": self.columns.split, "Groups": self.columns.group}
        yield ". ".join([reading, *(f"{name}: {column}" for name, column in extras.items() if column)]) + "."

    def _read_records(self, data: Data) -> Iterator[tuple[str, np.ndarray | None]]:
        assert self.inputs is not None
        return encoded_records(data, self.columns or Columns(["file"], ["label"]), self.inputs)

    def _padded_length(self, batch: Batch) -> int:
        return self._length(batch.inputs[0].numpy())

    def _length(self, record: np.ndarray) -> int:
        assert self.inputs is not None
        return self.inputs.length(record)

    def _collate(self, records: Sequence[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        assert self.inputs is not None
        return self.inputs.collate(records)

    @cached_property
    def _sources(self) -> list[Source]:
        return self._find_sources()

    @cached_property
    def _splits(self) -> dict[str, Split]:
        is_new = self.targets is None
        if self.columns is None or self.inputs is None:
            self.columns, self.inputs = self._choose(self._sources[0].training_table())
        records, inputs = self._read(self._sources, self.columns), self.inputs
        targets, splits = self._deal_numbers(records) if self.is_regression else self._deal_classes(records)
        assert self.targets is not None
        self.labels, self._objective = self.targets.names, _objective_of(self.targets)
        if is_new and isinstance(inputs, Series | Image):
            inputs.fit(map(records.array, np.flatnonzero(splits == TRAIN).tolist()))
        rows = {name: torch.from_numpy(np.flatnonzero(splits == number)) for number, name in enumerate(SPLITS)}
        self._records, self._trained = records, rows["train"].numpy()
        self.train_lengths = torch.from_numpy(records.lengths[self._trained])
        everything = _as_split(records, targets)
        return {name: everything.select(own) for name, own in rows.items()}

    def has_stated_test_split(self) -> bool:
        return bool((self._records.store.numbers("split") >= TEST).any())

    def labelled(self, path: Path, *, has_training_data: bool) -> Split:
        """All records of a new file or folder that the run can be scored on."""
        assert self.inputs is not None
        source = Source(path, "eval", list(READERS), list(KINDS_OF_FILES), "test")
        table = Table(source.folder_rows[:100] or [row for rows in source.samples.values() for row in rows], str(path))
        own = self.columns or Columns(["file"], ["label"])
        targets = [name for name in own.targets if plain_name(name) in table.columns]
        inputs = input_columns(table, own, self.inputs)
        columns = table.choose(inputs[:1], targets, None, is_regression=self.is_regression)
        records = self._read([source], Columns(inputs, columns.targets))
        if has_training_data:
            self.load(0)
            seen = np.isin(records.store.numbers("digest"), self._records.store.numbers("digest")[self._trained])
            records.leave_out(seen, "records that the run was trained on")
        else:
            warnings.warn("Without the training data, copies of it cannot be left out.", stacklevel=1)
        if isinstance(self.targets, Numbers):
            values = self.targets.tensor(records.numbers())
        else:
            assert self.targets is not None
            cells, codes = records.labels()
            is_known = np.array([self.targets.knows(cell) for cell in cells])
            records.leave_out(~is_known[codes], "records of other classes")
            cells, codes = records.labels()
            values = self.targets.tensor(cells)[codes]
        return _as_split(records, values).select(torch.from_numpy(np.flatnonzero(records.usable)))

    def _read(self, sources: list[Source], columns: Columns) -> Records:
        assert self.inputs is not None
        encode = Numbers.encode if self.is_regression else Classes.encode
        rules = {"is_speech_commands": self.is_speech_commands, "by_folders": self.by_folders}
        return Records(sources, columns, self.inputs, encode, self._only(), **rules)

    def _deal_classes(self, records: Records) -> tuple[Tensor, np.ndarray]:
        cells, codes = records.labels()
        if self.targets is None:
            assert self.columns is not None
            self.targets = Classes()
            declared = self._sources[0].declared_classes(self.columns.targets[0])
            is_trained = records.usable & (records.store.numbers("split") == TRAIN)
            self.targets.fit(cells, np.bincount(codes[is_trained], minlength=len(cells)), declared)
            self.targets.names = self._kept_classes(self.targets.names)
            _check_classes(self.targets, int(records.usable.sum()), self.columns.targets[0])
        assert isinstance(self.targets, Classes)
        if self.is_speech_commands and self._only() is None:  # Speech Commands has more words than are kept
            dropped = set(cells) - set(self._kept_classes(cells))
            records.usable &= ~np.isin(cells, list(dropped))[codes]
        used = np.unique(codes[records.usable])
        table = self.targets.tensor([cells[code] for code in used.tolist()])
        targets = table[np.searchsorted(used, codes).clip(max=len(used) - 1)]
        classes = np.zeros(len(codes), np.int64) if self.targets.is_multilabel else targets.numpy()
        splits = records.deal(classes, self.most_validation)
        if not self.targets.is_multilabel:
            _check_held_out_classes(classes, splits, self.targets.names)
        return targets, splits

    def _deal_numbers(self, records: Records) -> tuple[Tensor, np.ndarray]:
        values = records.numbers()
        splits = records.deal(np.zeros(len(values), np.int64), self.most_validation)
        if self.targets is None:
            assert self.columns is not None
            self.targets = Numbers()
            self.targets.fit(values[splits == TRAIN], self.columns.targets)
        assert isinstance(self.targets, Numbers)
        return self.targets.tensor(values), splits


def _as_split(records: Records, targets: Tensor) -> Split:
    def get(rows: Tensor) -> Batch:
        padded, mask = records.inputs.collate([records.array(row) for row in rows.tolist()])
        return Batch(padded, targets[rows], mask)

    lengths = records.lengths[records.usable]
    return Split(len(targets), get, None if lengths.min() == lengths.max() else torch.tensor(records.lengths))


def _objective_of(targets: Classes | Numbers) -> Objective:
    if isinstance(targets, Numbers):
        return ScaledRegression(targets)
    return MultiLabelling(targets.names) if targets.is_multilabel else Labelling(targets.names)


def _check_classes(classes: Classes, records: int, column: str) -> None:
    if len(classes.names) < 2:
        fix = "It needs two or more; of a folder per class, name the one that directly holds two or more class folders."
        raise InputError(f"The data gives only the classes {classes.names}. {fix}")
    if len(classes.names) > max(records / 2, 20) and not classes.is_multilabel:
        fix = "Name another column as task.target, or for numbers use task=regress."
        raise InputError(f"{column} has {len(classes.names):,} values in {records:,} records, so it is no class. {fix}")


def _check_held_out_classes(classes: np.ndarray, splits: np.ndarray, names: list[str]) -> None:
    for split in (VALIDATION, TEST):
        present = np.unique(classes[splits == split])
        unseen = [names[number] for number in np.setdiff1d(present, classes[splits == TRAIN]).tolist()]
        if len(unseen) == len(present):
            raise InputError(f"No {SPLITS[split]} class is a training class: {_some(unseen)}.")
        if unseen:
            warnings.warn(f"Training lacks these {SPLITS[split]} classes: {_some(unseen)}.", stacklevel=1)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{', '.join(names[:3])}, …, {names[-1]} ({len(names):,})"
