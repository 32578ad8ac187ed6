"""Check and time the fused kernels in another process, which a bad kernel may take down."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import torch

from zoo.ops.dispatch import table
from zoo.ops.dispatch.table import Case
from zoo.ops.dispatch.trial import trial
from zoo.ops.fftconv.rows.plan import LINEAR_MODES, plan_for

LENGTHS = tuple(2**power for power in range(7, 18))
SECONDS_PER_CASE = 300

Entry = dict[str, Any]


def cases_for(lengths: Sequence[int], dtypes: Sequence[torch.dtype]) -> list[Case]:
    """All that the fused kernels can serve at these lengths."""
    found: dict[str, Case] = {}
    for length in lengths:
        kinds = (*LINEAR_MODES, "circular", "dct", "dft")
        filters = [Case(k, form, dtype, length) for dtype in dtypes for k in kinds for form in ("static", "per-sample")]
        for case in [*filters, Case("dct", "bare", torch.float32, length), Case("dft", "bare", torch.float32, length)]:
            if plan_for(case.kind, length, case.dtype):
                found[case.key] = case
    return list(found.values())


def tune(
    cases: Sequence[Case], device: torch.device, *, again: bool = False, measure: Callable[..., Entry] = trial
) -> Iterator[tuple[Case, Entry]]:
    """Each entry is saved as it comes. Cases timed before are not timed again, unless asked."""
    known, worker = table.read(device), _Worker()
    try:
        for case in cases:
            entry = known.get(case.key)
            if again or entry is None or "failure" in entry:
                entry = worker.run(measure, case, device)
                table.record(device, case, entry)
            yield case, entry
    finally:
        worker.stop()


class _Worker:
    """A process that is replaced after any failure, since a GPU fault poisons its context."""

    def __init__(self) -> None:
        self.pool: ProcessPoolExecutor | None = None
        self.pid: int | None = None

    def run(self, measure: Callable[..., Entry], *arguments: Any) -> Entry:
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(_settle_in).result()
        try:
            return self.pool.submit(measure, *arguments).result(SECONDS_PER_CASE)
        except BrokenProcessPool:
            failure, self.pid = "the process crashed", None
        except TimeoutError:
            failure = f"no result in {SECONDS_PER_CASE} s"
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        self.stop()
        return {"backend": "torch", "failure": failure}

    def stop(self) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        if self.pool is not None:
            self.pool.shutdown(cancel_futures=True)
        self.pool = self.pid = None


def _settle_in() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    return os.getpid()
