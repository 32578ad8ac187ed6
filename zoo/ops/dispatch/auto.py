"""Under the default backend, a GPU kernel runs where its trial found it right and faster than the torch form."""

import time
import warnings
from collections.abc import Callable

import torch

from zoo.ops.dispatch import hardware, table
from zoo.ops.dispatch.op import Backend, Call
from zoo.ops.dispatch.table import Entry
from zoo.ops.dispatch.trial import trial
from zoo.utils.errors import InputError, first_line

UNFINISHED = "the process died or hung in its trial"


def died_once(entry: Entry) -> bool:
    """A scheduler or the user may have killed that process, so its trial gets a second chance."""
    return entry.get("deaths") == 1


class Decisions:
    """One process's choices. Each is made once, so that a recomputed forward pass goes the same way."""

    def __init__(self, is_stale: Callable[[Entry], bool] = died_once) -> None:
        self.is_stale = is_stale
        self.is_for_graph = False  # a replayed step pays for no launches, so only the GPU's own time counts
        self.entries: dict[tuple[torch.device, str], Entry] = {}
        self._warned: set[str] = set()

    def prefers(self, backend: Backend, call: Call) -> bool:
        """Tell whether the backend, which accepts this call, is right and faster than torch."""
        device = call.first.device
        entry = self.entries.get((device, call.key()))
        if entry is None:
            if hardware.is_capturing(device):
                return False
            entry = self._remember(call, self._look_up_or_try(backend, call))
        if self.is_for_graph and "device_ms" in entry:
            return entry["device_ms"][backend.name] < entry["device_ms"]["torch"]
        return entry["backend"] == backend.name

    def fall_back(self, backend: Backend, call: Call, error: Exception) -> None:
        """Leave the backend out from now on for calls like this one, on which it has raised."""
        self._remember(call, _failed(first_line(error)))

    def _remember(self, call: Call, entry: Entry) -> Entry:
        self.entries[call.first.device, call.key()] = entry
        if "failure" in entry:
            message = f"The GPU kernel for {call.key()} failed, so torch runs instead. `zoo tune` tries it again."
            self._warn_once(entry["failure"], f"{message} The cause: {entry['failure']}")
        return entry

    def _look_up_or_try(self, backend: Backend, call: Call) -> Entry:
        device, key = call.first.device, call.key()
        # Under the lock, processes that start together share one trial, and do not disturb its timing.
        with table.locked(device) as is_writable:
            try:
                entry = table.read(device).get(key)
            except InputError as error:
                self._warn_once(str(error), f"{error} Until then, each process tries the kernels anew.")
                entry, is_writable = None, False
            if entry is not None and not self.is_stale(entry):
                return entry

            def record(entry: Entry | None) -> None:
                if is_writable:
                    table.record(device, key, entry)

            deaths = 1 + (entry or {}).get("deaths", 0)
            record(_failed(UNFINISHED) | {"deaths": deaths})  # it stays only if the kernel takes the process down
            try:
                entry = trial(backend, call) | {"tried": time.time()}
            except BaseException as error:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)  # raises after a fault on the GPU
                record(None)  # a missing compiler or a full GPU says nothing about the next process
                if not isinstance(error, Exception):
                    raise
                return _failed(first_line(error))
            record(entry)
            return entry

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, stacklevel=1)


def _failed(cause: str) -> Entry:
    return {"backend": "torch", "failure": cause, "tried": time.time()}


DECISIONS = Decisions()
