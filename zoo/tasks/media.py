"""Define what `cifar10` and `speech` share: a data set on the Hub, or the user's files in its place."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from zoo.data.codecs.base import InputCodec
from zoo.data.codecs.classes import Classes
from zoo.data.schema.decide import decide_schema
from zoo.data.schema.input_kinds import InputOptions
from zoo.data.schema.schema import Schema
from zoo.data.sources import hub
from zoo.tasks.records import RecordTask
from zoo.utils.errors import InputError, unknown


class MediaTask(RecordTask):
    """A MediaTask classifies files of one kind, such as images or audio clips.

    Args:
        path: Parquet files, or a folder per class. None takes the data set from the Hub.
        classes: The classes to keep, or `all`. None keeps all, but of Speech Commands only the ten commands.
        crop: Keep only an image's centre square, or a clip's loudest second. None is on only for the Hub's data.
        ignore: Columns of Parquet files that have no role, or `folders` for the groups that folders and names state.
    """

    inputs: InputCodec
    hub_data: tuple[str, str | None]  # as `task.dataset` would name it, and its revision

    def __init__(
        self,
        *,
        path: Path | None = None,
        classes: list[str] | Literal["all"] | None = None,
        crop: bool | None = None,
        ignore: str | list[str] | None = None,
    ) -> None:
        super().__init__(path=path, ignore=ignore)
        if isinstance(classes, list) and len(set(classes)) < 2:
            raise InputError(f"classes needs at least two names, not {classes}.")
        self.classes, self.crop = classes, path is None if crop is None else crop
        self.only = sorted(name.casefold() for name in classes) if isinstance(classes, list) else None

    @cached_property
    def root(self) -> Path:
        dataset, revision = self.hub_data
        return self.path or hub.download(dataset, [".parquet"], revision)

    def fingerprint(self) -> str | None:
        return None if self.path is None else super().fingerprint()

    def new_schema(self) -> Schema:
        schema = decide_schema(self.sources[0], self.asked, InputOptions(), Classes())
        if not schema.inputs.media:
            raise InputError(f"{self.root} has no column of files. For other inputs, use task=classify.")
        return replace(schema, inputs=self.inputs)

    def kept_names(self, present: tuple[str, ...]) -> tuple[str, ...]:
        if not isinstance(self.classes, list):
            return present
        for name in self.classes:
            if name not in present:
                folders = {file.path.parent.name for file in self.sources[0].media}
                raise unknown("class", name, [*present, *folders, *self.sources[0].declared_classes("label")])
        return tuple(dict.fromkeys(self.classes))
