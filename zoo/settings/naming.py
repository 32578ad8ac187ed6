"""Name the runs of a sweep by the settings in which they differ."""

import hashlib
import json
from collections import Counter
from typing import Any

from zoo.settings.identity import identity

Settings = dict[str, Any]

DIGESTS = ("data", "loaded", "plugins", "teacher", "init", "pretrained")  # hashes, which tell a reader nothing
DIGEST_LENGTH = 6


def names_by_settings(configs: list[dict[str, Any]]) -> list[str]:
    """Name each run by the settings in which the runs differ, such as `gla state_size=8 seed=1`.

    The configs are values of `RunConfig.to_dict()`. A name starts with the mixer, and equal runs get equal names. An
    option of a mixer or a task is named only if it differs between runs of that mixer or task.
    """
    runs = [identity(config) for config in configs]
    named = [_differing(run, runs) for run in runs]
    for key in DIGESTS:  # only for runs that no setting tells apart
        twins = [[other for other, its in zip(runs, named, strict=True) if its == own] for own in named]
        named = [
            own | {key: _short_digest(run.get(key))} if _varies(key, same) else own
            for run, own, same in zip(runs, named, twins, strict=True)
        ]
    keys = {key for own in named for key in own}
    endings = Counter(key.rpartition(".")[2] for key in keys)
    short = {key: ending if endings[ending := key.rpartition(".")[2]] == 1 else key for key in keys}
    return [
        " ".join([own["mixer"], *(f"{short[key]}={_as_typed(value)}" for key, value in own.items() if key != "mixer")])
        for own in named
    ]


def _differing(run: Settings, runs: list[Settings]) -> Settings:
    """Return the run's mixer, and its settings that differ among comparable runs, with the seed last."""
    differing = {"mixer": run["mixer"]}
    derived = ["model.mlp_ratio"] if run.get("model.parameters") else []
    for key in sorted(run.keys() - {*DIGESTS, *derived}, key=lambda key: (key == "seed", key)):
        owner = next((name for name in ("mixer", "task") if key != name and key.startswith(name)), None)
        if _varies(key, [other for other in runs if owner is None or other[owner] == run[owner]]):
            differing[key] = run[key]
    return differing


def _varies(key: str, runs: list[Settings]) -> bool:
    return any(run.get(key) != runs[0].get(key) for run in runs)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _short_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:DIGEST_LENGTH] if value else "none"
