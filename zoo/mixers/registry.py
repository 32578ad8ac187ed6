"""Register, list and build mixers by name."""

from collections.abc import Callable
from typing import Any

from zoo.mixers.base import Mixer
from zoo.utils.registry import Constructor, Registry

MIXERS: Registry[Mixer] = Registry("mixer")


def register_mixer(name: str) -> Callable[[Constructor], Constructor]:
    """Decorate a `Mixer` subclass, or a function that returns one, to make it known by `name`."""
    return MIXERS.register(name)


def create_mixer(name: str, /, **options: Any) -> Mixer:
    """Build a mixer by name, as in `create_mixer("orchid", dim=64, seq_len=128)`."""
    return MIXERS.create(name, **options)


def list_mixers() -> list[str]:
    """Return the names of the registered mixers, sorted."""
    return MIXERS.names()
