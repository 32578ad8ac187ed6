"""Settings and times as text, and a console that leaves users' text alone."""

import json
from collections.abc import Mapping
from typing import Any

from rich.console import Console


def plain_console(*, quiet: bool = False) -> Console:
    """Users' names and paths are never read as markup, and never broken across lines."""
    return Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def as_words(settings: Mapping[str, Any]) -> list[str]:
    """Settings as a command line gives them."""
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


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"
