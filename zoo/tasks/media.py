"""What `cifar10` and `speech` share: a data set on the Hub, or the user's files in its place."""

from pathlib import Path
from typing import Any, Literal

from zoo.data.columns import Columns, Table
from zoo.data.files import download
from zoo.data.inputs import Inputs
from zoo.data.sources import Source
from zoo.tasks.records import RecordTask
from zoo.utils.errors import InputError, unknown


class MediaTask(RecordTask):
    """Classification of files of one kind.

    Args:
        path: Parquet files, or a folder per class. None takes the data set from the Hub.
        classes: The classes to keep, or `all`. None keeps all, but of Speech Commands only the ten commands.
        crop: Keep only an image's centre square, or a clip's loudest second. None is on only for the Hub's data.
    """

    endings: tuple[str, ...]
    hub: tuple[str, list[str], str | None]  # repository, file patterns, revision

    def __init__(
        self, *, path: Path | None = None, classes: list[str] | Literal["all"] | None = None, crop: bool | None = None
    ) -> None:
        if isinstance(classes, list) and len(set(classes)) < 2:
            raise InputError(f"classes needs at least two names, not {classes}.")
        self.path, self.classes, self.crop = path, classes, path is None if crop is None else crop

    def fingerprint(self) -> str | None:
        return None if self.path is None else super().fingerprint()

    def _adapt(self) -> dict[str, dict[str, Any]]:
        return {"task": {"crop": self.crop}}

    def _find_sources(self) -> list[Source]:
        root = self.path or download(*self.hub, "DIR, with Parquet files or a folder per class")
        return [Source(root, "task.path", [".parquet"], self.endings)]

    def _choose(self, table: Table) -> tuple[Columns, Inputs]:
        columns = table.choose([], [], None, is_regression=False)
        if table[columns.inputs[0]].kind != "media":
            raise InputError(f"{table.name} has no column of files. For other inputs, use task=classify.")
        assert self.inputs is not None
        return columns, self.inputs

    def _only(self) -> list[str] | None:
        return sorted(name.casefold() for name in self.classes) if isinstance(self.classes, list) else None

    def _kept_classes(self, present: list[str]) -> list[str]:
        if not isinstance(self.classes, list):
            return present
        declared = self._sources[0].declared_classes("label")
        for name in self.classes:
            if name not in present:
                raise unknown(
                    "class", name, [*present, *(row["label"] for row in self._sources[0].folder_rows), *declared]
                )
        return list(dict.fromkeys(self.classes))
