"""Codecs turn an input or a target into tensors and back. Each is a frozen value, which a run's schema stores.

An input's codec gives the encoder. A target's codec gives the head, the loss and the scores.
"""

from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.data.codecs.classes import Classes, Labels
from zoo.data.codecs.media import Audio, Image
from zoo.data.codecs.numbers import Numbers
from zoo.data.codecs.series import Series
from zoo.data.codecs.tags import Tags
from zoo.data.codecs.text import ModelText, Text

INPUT_CODECS: dict[str, type[InputCodec]] = {codec.__name__: codec for codec in (Text, ModelText, Series, Image, Audio)}
TARGET_CODECS: dict[str, type[TargetCodec]] = {codec.__name__: codec for codec in (Classes, Labels, Numbers, Tags)}
