"""Run the kernels' trials ahead of time: call each layer in another process, which a bad kernel may take down."""

import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from zoo.mixers.base import Mixer, takes_mask
from zoo.mixers.registry import create_mixer
from zoo.ops.dispatch import auto, table
from zoo.ops.dispatch.slices import MAX_POINTS
from zoo.ops.dispatch.table import Entry
from zoo.utils.errors import InputError, first_line

Entries = dict[str, Entry]


class Layer(NamedTuple):
    mixer: dict[str, Any]  # its name and options
    batch_size: int
    length: int
    dim: int
    dtype: torch.dtype  # of autocast

    def __str__(self) -> str:
        return f"{self.mixer['name']} at length {self.length:,} in {str(self.dtype).removeprefix('torch.')}"


def call_layer(layer: Layer, device: torch.device, started: float, again: bool) -> Entries:
    """Return the entries that the layer uses, in each direction, with and without padding.

    Failures from before `started` are tried anew, and with `again` all entries are.
    """
    auto.DECISIONS = auto.Decisions(lambda entry: entry.get("tried", 0) < started and (again or "failure" in entry))
    batch_size = min(layer.batch_size, max(MAX_POINTS // (layer.length * layer.dim), 2))  # a trial takes no more
    x = torch.randn(batch_size, layer.length, layer.dim, device=device)
    mask = torch.ones(batch_size, layer.length, dtype=torch.bool, device=device)
    mask[0, layer.length // 2 + 1 :] = False
    for mixer in _in_each_direction(layer):
        mixer.to(device)
        with torch.no_grad(), torch.autocast(device.type, layer.dtype, enabled=layer.dtype != torch.float32):
            mixer(x)
            if takes_mask(mixer):
                mixer(x, mask=mask)
    return {key: entry for (_, key), entry in auto.DECISIONS.entries.items()}


def _in_each_direction(layer: Layer) -> Iterator[Mixer]:
    """Build the mixer as it is given, and then in the other direction if it has one. A task may choose either."""
    options = {option: value for option, value in layer.mixer.items() if option != "name"}
    options |= {"dim": layer.dim, "seq_len": layer.length}
    mixer = create_mixer(layer.mixer["name"], **options)
    yield mixer
    with suppress(InputError):
        yield create_mixer(layer.mixer["name"], **options | {"causal": not mixer.causal})


def tune(
    layers: Sequence[Layer], device: torch.device, *, again: bool = False, call: Callable[..., Entries] = call_layer
) -> Iterator[tuple[Layer, Entries | str]]:
    """Yield each layer with its tuning entries, or with the reason why it did not run.

    Entries are saved as they come.
    """
    started, worker = time.time(), _Worker(device)
    try:
        for layer in layers:
            while True:
                before = table.read(device)
                result = worker.run(call, layer, device, started, again)
                # A trial that takes the worker down is marked as failed, so the next attempt gets past it.
                if not isinstance(result, str) or table.read(device) == before:
                    break
            yield layer, result
    finally:
        worker.stop()


class _Worker:
    """A _Worker runs calls in a process that is replaced after any failure, since a GPU fault poisons its context."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool: ProcessPoolExecutor | None = None
        self.pid: int | None = None

    def run(self, call: Callable[..., Entries], *arguments: Any) -> Entries | str:
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(_settle_in).result()
        pid, result = self.pid, self.pool.submit(call, *arguments)
        try:
            if table.wait_while_trials_advance(self.device, lambda seconds: bool(wait([result], seconds).done)):
                return result.result()
            failure = f"the process hung for {table.IDLE_SECONDS} s"
        except BrokenProcessPool:
            failure, self.pid = "the process crashed", None
        except Exception as error:
            failure = first_line(error)
        self.stop()
        self._blame_unfinished_trial(pid, failure)
        return failure

    def _blame_unfinished_trial(self, pid: int | None, failure: str) -> None:
        with table.locked(self.device) as is_writable:
            for key, entry in table.read(self.device).items():
                if is_writable and "unfinished" in entry and entry["unfinished"] == pid:
                    table.record(self.device, key, table.failed(failure))

    def stop(self) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)
        self.pool = self.pid = None


def _settle_in() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    warnings.filterwarnings("ignore", "The GPU kernel")  # the parent reports each failure
    return os.getpid()
