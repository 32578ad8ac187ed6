"""Replay a training step as one CUDA graph, so that the host does not launch its hundreds of kernels one by one.

A replay runs no Python. So a step that waits for the GPU, draws random numbers on the host or changes an attribute of a
module is never captured, and runs eagerly. The last warm-up step looks for all three.
"""

import inspect
import pickle
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.ops.dispatch import auto
from zoo.utils.errors import first_line

WARM_UP_STEPS = 3  # they compile and try the kernels, and make the optimizer's state
MAX_DEPTH, MAX_ITEMS = 3, 1024  # of the containers in an attribute that are watched

Step = Callable[[Tensor, Sequence[Batch]], Tensor]


class Recorder:
    """What capturing needs from CUDA."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """On the stream of the capture, since autograd and cuBLAS remember a stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    @contextmanager
    def counting_syncs(self) -> Iterator[list[object]]:
        """A list that gets an item for each time that the host waits for the GPU."""
        syncs: list[object] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield syncs
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                syncs.append(warning)
            else:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record `work` without running it. Returns what replays it, and the tensor that a replay fills."""
        graph = torch.cuda.CUDAGraph()
        # A failed capture would otherwise leave its stream current.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, stream=self.stream):
            result = work()
        return graph.replay, result


class GraphedStep:
    """Calls `step` on rates and microbatches, and replays it once their shapes have held for the warm-up.

    `owners` are the modules and other objects whose attributes the step might change.
    """

    def __init__(self, step: Step, model: nn.Module, owners: Sequence[object], recorder: Recorder) -> None:
        self.step, self.model, self.owners, self.recorder = step, model, owners, recorder
        self.obstacle: str | None = None  # why it runs eagerly for good
        self.replay: Callable[[], None] | None = None
        self._shapes: list[object] = []
        self._warm_steps = 0

    def __call__(self, rates: Tensor, microbatches: Sequence[Batch]) -> Tensor:
        """The result is valid until the next call."""
        tensors, eager = _flat(rates, microbatches), partial(self.step, rates, microbatches)
        shapes: list[object] = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if self.replay is None and self.obstacle is None:
            if shapes != self._shapes:
                self._shapes, self._warm_steps = shapes, 0
            if self._warm_steps < WARM_UP_STEPS:
                return self._warm_up(eager)
            self._capture(rates.clone(), [Batch(*map(torch.clone, batch.tensors())) for batch in microbatches])
        if self.replay is None or shapes != self._shapes:
            return eager()
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor)
        self.replay()
        return self._result

    def _warm_up(self, eager: Callable[[], Tensor]) -> Tensor:
        self._warm_steps += 1
        with self.recorder.warming_up(), _choosing_for_a_graph():
            if self._warm_steps < WARM_UP_STEPS:
                result = eager()
                self._before = self._attributes(result.device)  # so that the next batch's preparation is watched too
                return result
            generators = _host_generators()
            with self.recorder.counting_syncs() as syncs:
                result = eager()
        after = self._attributes(result.device)
        changed = [name for (n, name), leaves in after.items() if not _is_same(leaves, self._before.get((n, name)))]
        if syncs:
            self.obstacle = "it waits for the GPU, as .item() and boolean indexing do"
        elif generators != _host_generators():
            self.obstacle = "it draws random numbers on the host"
        elif changed:
            self.obstacle = f"it changes {changed[0]} in Python"
        return result

    def _capture(self, rates: Tensor, microbatches: Sequence[Batch]) -> None:
        self._inputs = _flat(rates, microbatches)
        try:
            with _choosing_for_a_graph():
                self.replay, self._result = self.recorder.capture(lambda: self.step(rates, microbatches))
        except Exception as error:  # a real fault is raised again by the eager step
            self.obstacle = f"its capture failed ({first_line(error)})"
            self.model.zero_grad()  # what the capture left there was never computed

    def _attributes(self, device: torch.device) -> dict[tuple[int, str], list[Any]]:
        return {
            (number, f"{type(owner).__name__}.{name}"): _leaves(value, device, MAX_DEPTH)
            for number, owner in enumerate(self.owners)
            for name, value in vars(owner).items()
        }


def _flat(rates: Tensor, microbatches: Sequence[Batch]) -> list[Tensor]:
    return [rates, *(tensor for batch in microbatches for tensor in batch.tensors())]


@contextmanager
def _choosing_for_a_graph() -> Iterator[None]:
    auto.DECISIONS.is_for_graph = True
    try:
        yield
    finally:
        auto.DECISIONS.is_for_graph = False


def _host_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


def _leaves(value: Any, device: torch.device, depth: int) -> list[Any]:
    """What changes if the host changes `value`, which may stay the same object meanwhile."""
    if isinstance(value, Tensor):
        return [value] if value.device == device else [value, value._version]
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return [pickle.dumps(value)]
    if isinstance(value, np.ndarray):
        return [value.flat[:MAX_ITEMS].tobytes()]
    if not depth or callable(value) or inspect.ismodule(value):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | deque):
        return [len(value), *(leaf for item in islice(value, MAX_ITEMS) for leaf in _leaves(item, device, depth - 1))]
    return [value, *_leaves(getattr(value, "__dict__", {}), device, depth)]


def _is_same(now: list[Any], before: list[Any] | None) -> bool:
    if before is None or len(now) != len(before):
        return False
    return all(a is b or (type(a) in (int, float, str, bytes) and a == b) for a, b in zip(now, before, strict=True))
