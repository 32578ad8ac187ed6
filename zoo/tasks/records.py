"""Define what the tasks on records with targets share."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import nn

from zoo.data.batch import Batch
from zoo.data.codecs.base import MAX_LENGTH, EncoderOptions, TargetCodec
from zoo.data.labelled import Labelled, by_strata, split_records
from zoo.data.records import Records
from zoo.data.schema.schema import Schema
from zoo.data.sources.source import joint_fingerprint
from zoo.data.splitting.history import History
from zoo.data.splitting.splitter import HoldOut
from zoo.tasks.base import Splits
from zoo.tasks.files import FileTask


class RecordTask(FileTask):
    """A RecordTask trains on records with targets. Its mixers read both ways, and its codecs give encoder and head."""

    causal = False
    most_validation = 2**62
    encoder_options = EncoderOptions()
    only: list[str] | None = None  # the classes to read, in lower case, where the user has named some

    @abstractmethod
    def new_schema(self) -> Schema:
        """Decide the schema of a new run. Its codecs have not been fitted yet."""

    def kept_names(self, present: tuple[str, ...]) -> tuple[str, ...]:
        """Return the classes that the model predicts, of those that the data has."""
        return present

    def hold_out_rule(self, records: Records, strata: np.ndarray) -> HoldOut:
        return by_strata(self.most_validation)(records, strata)

    def load(self, seed: int) -> Splits:
        self.labels = list(self.stated_objective().names)
        return self.labelled.splits

    def encoder(self, dim: int) -> nn.Module:
        return self.data_schema().inputs.encoder(dim, self.encoder_options)

    def head(self, dim: int) -> nn.Module:
        return self.stated_objective().head(dim)

    def fingerprint(self) -> str | None:
        return joint_fingerprint(self.sources)

    def data_schema(self) -> Schema:
        return self.prior.schema or self.labelled.schema

    def data_history(self) -> History:
        return self.labelled.history

    def stated_objective(self) -> TargetCodec:
        targets = self.data_schema().targets
        assert targets is not None
        return targets

    def longest_example(self) -> tuple[str, int]:
        row = int((self.records.lengths * self.records.usable).argmax())
        return self.records.where(row), min(
            int(self.records.lengths[row]), getattr(self.stated_objective(), "window", None) or MAX_LENGTH
        )

    def padded_length(self, batch: Batch) -> int:
        return self.data_schema().inputs.length(batch.inputs[0].numpy())

    @cached_property
    def records(self) -> Records:
        return Records(self.sources, self.prior.schema or self.new_schema(), only=self.only)

    @cached_property
    def labelled(self) -> Labelled:
        is_new = self.prior.schema is None
        targets = self._named_targets() if is_new else self.stated_objective()
        return split_records(self.records, targets, self.prior.history(), self.hold_out_rule, fit=is_new)

    def _named_targets(self) -> TargetCodec:
        records, schema = self.records, self.records.schema
        assert schema.targets is not None
        cells, codes = records.usable_targets()
        declared = replace(schema.targets, names=tuple(self.sources[0].declared_classes(schema.roles.target[0])))
        targets = declared.with_names(cells, np.bincount(codes[records.usable]), schema.roles.target)
        return replace(targets, names=self.kept_names(targets.names))
