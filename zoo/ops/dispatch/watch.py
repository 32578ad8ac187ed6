"""Run a trial in a thread of its own, while the caller reports its progress and can stop it.

Most of a long trial is Triton's compiler: an autotuner such as fla's builds hundreds of kernels. So each kernel that
is built counts as progress, and is a moment at which the trial can stop.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from zoo.ops.dispatch import table
from zoo.ops.dispatch.table import Entry

SECONDS_BETWEEN_LINES = 10


class StoppedError(Exception):
    """The trial was told to stop before it had a result."""


def run_watched(
    trial: Callable[[], Entry],
    key: str,
    *,
    should_stop: Callable[[], bool],
    on_progress: Callable[[], None],
    on_hang: Callable[[], None],
) -> Entry:
    """Return the trial's result. `on_hang` is called once, after `table.IDLE_SECONDS` without progress."""
    started = last_progress = last_line = time.monotonic()
    kernels, has_hung, caller_has_left = 0, False, False

    def after_each_kernel() -> None:
        nonlocal kernels, last_progress
        kernels, last_progress = kernels + 1, time.monotonic()
        on_progress()
        if caller_has_left or should_stop():
            raise StoppedError

    def work() -> Entry:
        with _listening_to_the_compiler(after_each_kernel):
            return trial()

    # A new thread has none of the caller's modes: autocast, no_grad, checkpointing's hooks or a graph's memory pool.
    with ThreadPoolExecutor(1) as elsewhere:
        try:
            result = elsewhere.submit(work)
            while not wait([result], table.POLL_SECONDS).done:
                now = time.monotonic()
                if now - last_line >= SECONDS_BETWEEN_LINES:
                    last_line = now
                    progress = f"{kernels} GPU kernels built in {now - started:.0f} s"
                    print(f"First use of {key}: {progress}. Later runs reuse them.", file=sys.stderr, flush=True)
                if now - last_progress >= table.IDLE_SECONDS and not has_hung:
                    has_hung = True
                    on_hang()
        finally:
            caller_has_left = True  # as by Ctrl-C
    return result.result()


@contextmanager
def _listening_to_the_compiler(after_each_kernel: Callable[[], None]) -> Iterator[None]:
    """Call back whenever Triton has built a kernel for this thread, or has loaded one from its cache."""
    try:
        from triton import knobs
    except ImportError:  # not every backend needs Triton
        yield
        return
    previous, thread = knobs.compilation.listener, threading.current_thread()

    def listen(**details: Any) -> None:
        if previous is not None:
            previous(**details)
        if threading.current_thread() is thread:
            after_each_kernel()

    knobs.compilation.listener = listen
    try:
        yield
    finally:
        knobs.compilation.listener = previous
