"""Sequence mixers behind one interface, with one trainer.

Names load on first use, so that `zoo --help` needs no torch and a layer needs no trainer.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.analysis.distill import distill
    from zoo.analysis.export import export
    from zoo.analysis.predict import embed, predict
    from zoo.conversion.command import convert
    from zoo.mixers import Mixer, create_mixer, list_mixers, register_mixer
    from zoo.mixers.penalty import DecayPenalty
    from zoo.models import Backbone, Block
    from zoo.reporting.results import results
    from zoo.runs.run import load
    from zoo.swap import replace_attention
    from zoo.tasks import SyntheticTask, Task, register_task
    from zoo.training.api import train

__all__ = [
    "Backbone",
    "Block",
    "DecayPenalty",
    "Mixer",
    "SyntheticTask",
    "Task",
    "convert",
    "create_mixer",
    "distill",
    "embed",
    "export",
    "list_mixers",
    "load",
    "predict",
    "register_mixer",
    "register_task",
    "replace_attention",
    "results",
    "train",
]

_HOMES = {
    "zoo.mixers": ("Mixer", "create_mixer", "list_mixers", "register_mixer"),
    "zoo.mixers.penalty": ("DecayPenalty",),
    "zoo.models": ("Backbone", "Block"),
    "zoo.analysis.distill": ("distill",),
    "zoo.analysis.export": ("export",),
    "zoo.analysis.predict": ("embed", "predict"),
    "zoo.conversion.command": ("convert",),
    "zoo.tasks": ("SyntheticTask", "Task", "register_task"),
    "zoo.reporting.results": ("results",),
    "zoo.runs.run": ("load",),
    "zoo.swap": ("replace_attention",),
    "zoo.training.api": ("train",),
}


def __getattr__(name: str) -> Any:
    if name in ("mixers", "ops"):
        return import_module(f"zoo.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("mixer-zoo")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
