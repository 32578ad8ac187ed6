"""Store the trials' results on disk, in one file for each GPU model, Triton version and revision of the kernels."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from zoo.ops.dispatch import hardware
from zoo.utils.errors import InputError
from zoo.utils.io import cache_folder, read_bytes, write_atomically

FORMAT = 1
IDLE_SECONDS = 300  # without progress, after which a trial counts as hung
POLL_SECONDS = 0.1

# An entry has "backend", the name of the winner, and one of these:
#   "error", "shape", "ms" and on a GPU "device_ms", with a time for torch and one for the kernel
#   "failure", the reason
#   "unfinished", the id of the process that began the trial
Entry = dict[str, Any]


def path_for(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    stem = re.sub(r"[^\w.]+", "-", f"{name} triton {hardware.triton_version()} {_revision()}")
    return cache_folder("tuning") / f"{stem}.json"


@cache
def _revision() -> str:
    """Hash our ops, and the versions of the libraries that bring the other kernels."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    versions = [torch.__version__, *map(hardware.package_version, ("fla-core", "flash-attn"))]
    return hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:8]


def read(device: torch.device) -> dict[str, Entry]:
    """Return the entries of this revision's table, by case and backend. It is written atomically, so needs no lock."""
    return read_file(path_for(device))


def read_file(path: Path) -> dict[str, Entry]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises under a folder that cannot be read)
        return {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(read_bytes(path))
        if stored["format"] == FORMAT and all(map(_is_entry, stored["entries"].values())):
            return stored["entries"]
    raise InputError(f"{path} is not a tuning table of format {FORMAT}. Delete it.")


def _is_entry(entry: Entry) -> bool:
    timings = [entry[key] for key in ("ms", "device_ms") if key in entry]
    has_times = all(len(ms) == 2 and "torch" in ms and min(ms.values()) > 0 for ms in timings)
    has_words = isinstance(entry["backend"], str) and isinstance(entry.get("failure", ""), str)
    return has_times and has_words and entry.get("tried", 0) >= 0


def failed(cause: str) -> Entry:
    return {"backend": "torch", "failure": cause, "tried": time.time()}


def mark_progress(device: torch.device) -> None:
    """Tell the processes that wait for a trial that it has not hung."""
    with suppress(OSError):
        os.utime(path_for(device))


def wait_while_trials_advance(device: torch.device, is_over: Callable[[float], bool]) -> bool:
    """Poll `is_over` until it returns True. Return False if no trial makes progress for `IDLE_SECONDS`.

    `is_over` must wait for the seconds that it is given.
    """
    last_change, deadline = None, time.monotonic() + IDLE_SECONDS
    while not is_over(POLL_SECONDS):
        with suppress(OSError):
            if (change := path_for(device).stat().st_mtime_ns) != last_change:
                last_change, deadline = change, time.monotonic() + IDLE_SECONDS
        if time.monotonic() > deadline:
            return False
    return True


@contextmanager
def locked(device: torch.device, should_stop: Callable[[], bool] = lambda: False) -> Iterator[bool]:
    """Keep other processes from writing the table. It gives False where that fails, as in a cache that is read-only."""
    from filelock import FileLock, Timeout

    path, is_held = path_for(device), False

    def try_to_lock(seconds: float) -> bool:
        nonlocal is_held
        with suppress(Timeout):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=seconds))
            is_held = True
        return is_held or should_stop()

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            wait_while_trials_advance(device, try_to_lock)
        yield is_held


def record(device: torch.device, key: str, entry: Entry | None) -> None:
    """Set an entry, or remove it. The caller holds the lock."""
    entries = {name: value for name, value in (read(device) | {key: entry}).items() if value is not None}
    with suppress(OSError):  # a full disk costs the next process a trial, and must not stop this one
        write_atomically(path_for(device), json.dumps({"format": FORMAT, "entries": entries}, indent=1) + "\n")
