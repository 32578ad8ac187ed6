"""Decide whether two runs are the same, by their whole resolved configs and their data.

The functions here take a config as `config.yaml` stores it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.settings.options import mixer_parameters, task_parameters
from zoo.tasks import TASKS

Stored = Mapping[str, Any]

# These change how a run is carried out and not what it is, so they may differ when it resumes.
INCIDENTAL = (
    "ess_every",
    "accumulate",
    "device",
    "compile",
    "cuda_graph",
    "workers",
    "trackers",
    "tensorboard",
    "quiet",
)
PATHS = ["task.path", "task.test_path", "task.validation_path", "task.reference", "task.annotation"]
IN_WORDS = {
    "data": "the data files differ",
    "loaded": "the task's data differs",
    "plugins": "the plugins' code differs",
    "teacher": "one was distilled from a teacher that the other was not",
    "pretrained": "the pretrained models' configs differ",
    "init": "they start from different weights",
}


def identity(stored: Stored) -> dict[str, Any]:
    """Return what decides the result, by dotted key. Files count by their content, so they may move."""
    flat = {"seed": stored["seed"], "data": stored["data"], "plugins": sorted(p["sha256"] for p in stored["plugins"])}
    flat |= {key: stored[key] for key in ("teacher", "loaded") if stored.get(key)}
    if stored.get("init"):
        flat["init"] = stored["init"]["sha256"]
    if stored.get("pretrained"):
        record = stored["pretrained"]
        config = {key: value for key, value in record["config"].items() if key != "transformers_version"}
        flat |= {"layers": record["layers"], "pretrained": [config, record["separator"], record["positions"]]}
    flat |= flat_settings(stored)
    ignored = [f"trainer.{name}" for name in INCIDENTAL] + (PATHS if stored["data"] else [])
    if flat.get("trainer.schedule") == "constant":  # no step depends on the number of steps, so the run can go on
        ignored.append("trainer.max_steps")
    return {key: value for key, value in flat.items() if key not in ignored}


def flat_settings(stored: Stored) -> dict[str, Any]:
    """Return the options of the mixers, the task, the model and the trainer, by dotted key."""
    mixers = as_specs(stored["mixer"])
    flat: dict[str, Any] = {}
    sections = {"mixer" if len(mixers) == 1 else f"mixer[{n}]": spec for n, spec in enumerate(mixers)}
    for section, options in (sections | {name: stored[name] for name in ("task", "model", "trainer")}).items():
        flat |= {section if key == "name" else f"{section}.{key}": value for key, value in options.items()}
    return flat | {"mixer": "+".join(spec["name"] for spec in mixers)}


def digest(stored: Stored) -> str:
    return hashlib.sha256(json.dumps(identity(stored), sort_keys=True).encode()).hexdigest()[:8]


def name_digest(stored: Stored) -> str:
    """Return the digest in a run's name. It leaves out the `implied` values, so that a release can add options.

    For a user's mixer or task, it also leaves out the defaults and the loaded data. Only `differences` tells such runs
    apart.
    """

    def stated(section: str, options: Stored) -> dict[str, Any]:
        omitted = implied(section, options) or _users_defaults(section, options)
        return {key: value for key, value in options.items() if key not in omitted or value != omitted[key]}

    return digest(by_section(stored, stated) | {"loaded": None})


def differences(stored: Stored, wanted: Stored) -> list[str]:
    """List how a stored run differs from a wanted one. The list is empty if they are the same run."""
    there, here = identity(stored), identity(wanted)
    keys = ["mixer", "task", "plugins"]
    if all(there[key] == here[key] for key in keys):  # otherwise their options cannot be compared
        keys = [key for key in here | there if key != "loaded" or key in there]  # what was not recorded cannot differ
        if there["trainer.schedule"] != here["trainer.schedule"]:
            keys.remove("trainer.max_steps")  # it is in the identity of only one of the two
    return [
        IN_WORDS.get(key) or f"{key} is {there.get(key, 'not set')} there and {here.get(key, 'not set')} here"
        for key in keys
        if there.get(key) != here.get(key)
    ]


def by_section(stored: Stored, change: Callable[[str, Stored], Stored]) -> dict[str, Any]:
    changed = {section: change(section, stored[section]) for section in ("task", "model", "trainer")}
    return {**stored, **changed, "mixer": [change("mixer", spec) for spec in as_specs(stored["mixer"])]}


def implied(section: str, options: Stored) -> dict[str, Any]:
    """Return a section's implied values: a run's name omits them, and a stored config that lacks a key gets them."""
    values = _implied_table()[section]
    return values.get(options["name"], {}) if section in ("mixer", "task") else values


@cache
def _implied_table() -> dict[str, Any]:
    return yaml.safe_load(files("zoo.settings").joinpath("implied.yaml").read_text("utf-8"))


def _users_defaults(section: str, options: Stored) -> dict[str, Any]:
    if section not in ("mixer", "task"):
        return {}
    registry, parameters = (MIXERS, mixer_parameters) if section == "mixer" else (TASKS, task_parameters)
    if registry.is_built_in(name := options["name"]):
        return {}
    return json.loads(json.dumps({key: p.default for key, p in parameters(name).items()}, default=str))
