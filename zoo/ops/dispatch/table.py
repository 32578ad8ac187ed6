"""The trials' results on disk: one file for each GPU model, Triton version and revision of the kernels."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from zoo.ops.dispatch import hardware
from zoo.utils.errors import InputError
from zoo.utils.io import cache_folder, read_bytes, write_atomically

FORMAT = 1
BACKENDS = ("torch", "triton")
LOCK_SECONDS = 300

Entry = dict[str, Any]  # "backend", and then "failure", or "error", "shape", "ms" and on a GPU "device_ms"


def path_for(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    stem = re.sub(r"[^\w.]+", "-", f"{name} triton {hardware.triton_version()} {_revision()}")
    return cache_folder("tuning") / f"{stem}.json"


@cache
def _revision() -> str:
    """Of our ops, and of the libraries that bring the other kernels."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = [torch.__version__, *(package.version for package in metadata.distributions(name="fla-core"))]
    return hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:8]


def read(device: torch.device) -> dict[str, Entry]:
    """The entries, by `Call.key`."""
    path = path_for(device)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises under a folder that cannot be read)
        return {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(read_bytes(path))
        if stored["format"] == FORMAT and all(map(_is_entry, stored["entries"].values())):
            return stored["entries"]
    raise InputError(f"{path} is not a tuning table of format {FORMAT}. Delete it.")


def _is_entry(entry: Entry) -> bool:
    has_times = all(entry[key][name] > 0 for key in ("ms", "device_ms") if key in entry for name in BACKENDS)
    has_types = isinstance(entry.get("failure", ""), str) and entry.get("tried", 0) >= 0
    return entry["backend"] in BACKENDS and has_times and has_types


@contextmanager
def locked(device: torch.device) -> Iterator[bool]:
    """Keep other processes from the table. It gives False where that fails, as in a cache that is read-only."""
    from filelock import FileLock

    path, is_held = path_for(device), False
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS))
            is_held = True
        yield is_held


def record(device: torch.device, key: str, entry: Entry | None) -> None:
    """Set an entry, or remove it. The caller holds the lock."""
    entries = {name: value for name, value in (read(device) | {key: entry}).items() if value is not None}
    with suppress(OSError):  # a full disk costs the next process a trial, and must not stop this one
        write_atomically(path_for(device), json.dumps({"format": FORMAT, "entries": entries}, indent=1) + "\n")
