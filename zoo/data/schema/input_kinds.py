"""Choose the codec that reads the columns of the input."""

from dataclasses import dataclass

import numpy as np

from zoo.data.codecs.base import InputCodec
from zoo.data.codecs.cells import array_in
from zoo.data.codecs.decode import is_audio
from zoo.data.codecs.media import Audio, Image
from zoo.data.codecs.series import Series
from zoo.data.codecs.text import Text
from zoo.data.schema.sample import Column, Sample, mostly
from zoo.data.schema.schema import Roles
from zoo.data.sources.files import media_kind
from zoo.data.sources.rows import Media, TimeFirst
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of

TIME_OVER_CHANNELS = 4


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """InputOptions holds the user's options for each kind of input."""

    max_length: int | None = None
    channels_first: bool | None = None
    size: int = 32
    patch: int = 4
    stride: int = 160


def choose_input_codec(sample: Sample, roles: Roles, options: InputOptions) -> InputCodec:
    columns = [sample[name] for name in roles.input]
    kinds, first = {column.kind for column in columns} - {"empty"}, columns[0]
    if roles.time:
        return Series(channels=len(columns), max_length=options.max_length)
    if roles.takes_more_steps or (kinds == {"number"} and len(columns) > 1):
        return Series(channels=1, max_length=options.max_length)
    if kinds == {"array"}:
        return _series(sample, roles, options)
    if kinds & {"array", "media"} and len(columns) > 1:
        raise InputError(
            f"These columns cannot be one input: {some_of([column.name for column in columns])}. "
            "Name one of them as task.input."
        )
    if kinds == {"media"}:
        return _media(first, options)
    if any(isinstance(item, Media) for cell in first.cells if isinstance(cell, list) for item in cell):
        raise InputError(f"The column {first.name!r} holds a list of files, and must hold one.")
    if first.cells and mostly(isinstance(cell, str) and " " not in cell and media_kind(cell) for cell in first.cells):
        raise InputError(
            f"The column {first.name} lists files. "
            "Put the files in a folder per class, and set task.path to the parent of those folders."
        )
    letters = None if kinds - {"dna", "protein"} or not kinds else "protein" if "protein" in kinds else "dna"
    return Text(letters=letters, max_length=options.max_length)


def _media(column: Column, options: InputOptions) -> InputCodec:
    files = [cell for cell in column.cells if isinstance(cell, Media)]
    kind = media_kind(files[0].name) or ("audio" if is_audio(files[0].read()) else "image")
    if kind == "image":
        return Image(size=options.size, patch=options.patch)
    if kind == "audio":
        return Audio(stride=options.stride, max_length=options.max_length)
    texts = [file.read()[:1000].decode(errors="replace") for file in files]
    return Text(letters="dna" if Column("text", texts).kind == "dna" else None, max_length=options.max_length)


def _series(sample: Sample, roles: Roles, options: InputOptions) -> Series:
    arrays = [[array for row in sample.rows if (array := array_in(row, name)).size] for name in roles.input]
    grids = [array.shape for own in arrays for array in own if array.ndim == 2 and not isinstance(array, TimeFirst)]
    channels_first = _has_channels_first(grids) if options.channels_first is None else options.channels_first
    firsts = [own[0] if own else np.empty(0) for own in arrays]
    turned = [array.T if channels_first and not isinstance(array, TimeFirst) else array for array in firsts]
    channels = sum(array.shape[1] if array.ndim == 2 else 1 for array in turned)
    return Series(channels=channels, channels_first=channels_first, max_length=options.max_length)


def _has_channels_first(shapes: list[tuple[int, ...]]) -> bool:
    """Test whether arrays are (channels, steps). Time is the axis that varies, or that is several times the other."""
    if not shapes:
        return False
    first_varies, second_varies = (len({shape[axis] for shape in shapes}) > 1 for axis in (0, 1))
    if first_varies or second_varies:
        return not first_varies
    rows, columns = shapes[0]
    if max(rows, columns) >= TIME_OVER_CHANNELS * min(rows, columns) or min(rows, columns) == 1:
        return columns > rows
    cause = (
        f"Each record has the shape {shapes[0]}. "
        f"Set task.channels_first to true if it has {rows} channels, or to false if it has {columns}."
    )
    raise MissingOptionError(cause, {"task.channels_first": columns > rows})
