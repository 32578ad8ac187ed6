"""Parse the words of a command line into names and `key=value` settings in Hydra's grammar."""

import os
import re
from collections.abc import Sequence
from typing import Any

from hydra.errors import HydraException

from zoo.settings import hydra_adapter
from zoo.utils.errors import InputError

SETTING = re.compile(r"\+{0,2}([A-Za-z_](?:[\w./-]| \b)*)=(.*)", re.DOTALL)  # a suite's label may hold spaces
VERBATIM_KEYS = ("audio", "data", "image", "init", "note", "out", "prompt", "suite", "text")


class Axis(list[Any]):
    """An Axis holds the values of one setting in a sweep, such as `seed=0,1,2` or `seed=range(3)`."""


def parse_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    names, settings = [], {}
    for word in words:
        match = SETTING.fullmatch(word)
        if match is None or os.path.exists(word):  # noqa: PTH110 (a name may hold "=", and Path raises on a long word)
            names.append(word)
        else:
            settings[match[1]] = _parse_value(*match.groups())
    return names, settings


def _parse_value(key: str, text: str) -> Any:
    """Parse a value. Paths and prose stay as they are: Hydra would want spaces, commas and accents quoted."""
    if not text:
        raise InputError(f"{key}= needs a value.")
    if text == "null" and key.endswith("_path"):
        return None
    if key in VERBATIM_KEYS or key.endswith((".path", "_path", ".dataset", "reference", ".annotation")):
        return _unquote(text)
    if key == "plugins":
        return _split_list(text)
    try:
        override = hydra_adapter.parse_value(text)
    except HydraException:
        return _split_list(text) if text.startswith("[") and text.endswith("]") else text
    if override.is_sweep_override():
        is_listed = override.is_choice_sweep() or override.is_range_sweep()
        values = Axis(override.sweep_iterator() if is_listed else ())
        if not values:
            raise InputError(f"{key}={text} lists no values. Name them, as in seed=0,1,2 or seed=range(3).")
        return values
    return override.value()


def _split_list(text: str) -> list[str]:
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    is_one_file = os.path.isfile(inner)  # noqa: PTH113
    entries = [inner] if is_one_file else re.findall(r"""\s*("[^"]*"|'[^']*'|[^,]+)""", inner)
    return [_unquote(entry.strip()) for entry in entries if entry.strip()]


def _unquote(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if is_quoted else text
