"""Write settings as the `key=value` words of a command line."""

import json
from collections.abc import Mapping
from typing import Any


def as_words(settings: Mapping[str, Any]) -> list[str]:
    """Return a `key=value` for each setting. A mapping stands for dotted keys."""
    words = []
    for key, value in settings.items():
        if isinstance(value, Mapping):
            words += as_words({key if name == "name" else f"{key}.{name}": item for name, item in value.items()})
        else:
            words.append(f"{key}={as_typed(value)}")
    return words


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
