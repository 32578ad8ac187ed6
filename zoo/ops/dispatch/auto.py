"""Let the backend `auto` run a GPU kernel only where its trial found it right and faster than torch."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from zoo.ops.dispatch import hardware, table
from zoo.ops.dispatch.op import Backend, Call
from zoo.ops.dispatch.table import Entry
from zoo.ops.dispatch.trial import trial
from zoo.ops.dispatch.watch import StoppedError, run_watched
from zoo.utils.errors import InputError, first_line


class Decisions:
    """Decisions holds one process's choices of backend.

    Each is made once, so that a recomputed forward pass goes the same way.
    """

    def __init__(self, is_stale: Callable[[Entry], bool] = lambda entry: False) -> None:
        self.is_stale = is_stale
        self.is_for_graph = False  # a replayed step pays for no launches, so only the GPU's own time counts
        self.entries: dict[tuple[torch.device, str], Entry] = {}
        self._interrupted = threading.Event()
        self._warned: set[str] = set()

    def prefers(self, backend: Backend, call: Call) -> bool:
        """Tell whether the backend, which accepts this call, is right and faster than torch."""
        device, key = call.first.device, _key(backend, call)
        entry = self.entries.get((device, key))
        if entry is None:
            if hardware.is_capturing(device) or self._interrupted.is_set():
                return False
            try:
                entry = self._remember(device, key, self._look_up_or_try(backend, call))
            except StoppedError:
                return False
        if self.is_for_graph and "device_ms" in entry:
            return min(entry["device_ms"], key=entry["device_ms"].get) == backend.name
        return entry["backend"] == backend.name

    def fall_back(self, backend: Backend, call: Call, error: Exception) -> None:
        """Leave the backend out from now on for calls like this one, on which it has raised."""
        self._remember(call.first.device, _key(backend, call), table.failed(first_line(error)))

    @contextmanager
    def stopping_trials_at(self, interrupted: threading.Event) -> Iterator[None]:
        """Give up all trials once the event is set, so that a caller who defers Ctrl-C can finish its step on torch."""
        previous, self._interrupted = self._interrupted, interrupted
        try:
            yield
        finally:
            self._interrupted = previous

    def _remember(self, device: torch.device, key: str, entry: Entry) -> Entry:
        self.entries[device, key] = entry
        if "failure" in entry:
            message = f"The GPU kernel for {key} failed, so torch runs instead. `zoo tune` tries it again."
            self._warn_once(entry["failure"], f"{message} The cause: {entry['failure']}")
        return entry

    def _look_up_or_try(self, backend: Backend, call: Call) -> Entry:
        device, key = call.first.device, _key(backend, call)
        try:
            if self._is_settled(entry := table.read(device).get(key, {})):
                return entry
            # A trial waits for the GPU. Under DDP, that may wait for an all-reduce with a peer that wants the lock.
            hardware.synchronize(device)
            # Under the lock, processes that start together share one trial, and do not disturb its timing.
            with table.locked(device, self._interrupted.is_set) as is_writable:
                if self._is_settled(entry := table.read(device).get(key, {})):
                    return entry
                if is_writable and "unfinished" in entry:
                    cause = f"The GPU kernel for {key} was on trial when a process ended, so it is tried again."
                    self._warn_once(cause, f"{cause} If it crashes, run `zoo tune`, or choose the backend 'torch'.")
                return self._try(backend, call, is_writable)
        except InputError as error:
            self._warn_once(str(error), f"{error} Until then, each process tries the kernels anew.")
            return self._try(backend, call, is_writable=False)

    def _is_settled(self, entry: Entry) -> bool:
        return bool(entry) and "unfinished" not in entry and not self.is_stale(entry)

    def _try(self, backend: Backend, call: Call, is_writable: bool) -> Entry:
        """Run the trial and store its result.

        A kernel is marked as failed only for a fault that was seen, never because the process was killed.
        """
        device, key = call.first.device, _key(backend, call)
        if self._interrupted.is_set():
            raise StoppedError

        def record(entry: Entry | None) -> None:
            if is_writable:
                table.record(device, key, entry)

        record({"backend": "torch", "unfinished": os.getpid()})
        try:
            entry = run_watched(
                partial(trial, backend, call),
                key,
                should_stop=self._interrupted.is_set,
                on_progress=partial(table.mark_progress, device),
                on_hang=lambda: record(table.failed("its trial hung")),
            )
        except StoppedError:
            record(None)
            raise
        except Exception as error:
            try:
                hardware.synchronize(device)
            except RuntimeError as fault:  # this process can use the GPU no more
                record(table.failed(f"it faulted the GPU ({first_line(fault)})"))
                raise
            record(None)  # a missing compiler or a full GPU says nothing about the next process
            return table.failed(first_line(error))
        except KeyboardInterrupt:
            record(None)
            raise
        entry = entry | {"tried": time.time()}
        record(entry)
        return entry

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, stacklevel=1)


def _key(backend: Backend, call: Call) -> str:
    return f"{call.key()} by {backend.name}"


DECISIONS = Decisions()
