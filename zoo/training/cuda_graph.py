"""Replay a training step as one CUDA graph, so that the host does not launch its hundreds of kernels one by one.

A replay runs no Python. So a step that waits for the GPU, draws random numbers on the host or changes an attribute of a
module is never captured, and runs eagerly. The warm-up steps look for all three.

A graph serves one shape, so there is one for each shape that keeps coming. Batches of many lengths are padded to a few.
"""

import inspect
import pickle
import random
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.data.batch import Batch
from zoo.ops.dispatch import auto
from zoo.ops.launching import next_power_of_2
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.utils.errors import InputError, first_line

WARM_UP_STEPS = 3  # for each shape. They compile and try the kernels, and make the optimizer's state
MAX_GRAPHS = 32
MIN_PADDED_LENGTH = 32
MAX_DEPTH, MAX_ITEMS = 3, 1024  # of the containers in an attribute that are watched

Step = Callable[[Tensor, Sequence[Batch]], Tensor]


class Recorder:
    """A Recorder wraps the CUDA calls that capturing a graph needs."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, so they share their memory

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run the `with` block on the stream of the capture, since autograd and cuBLAS remember a stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    @contextmanager
    def counting_syncs(self) -> Iterator[list[object]]:
        """Yield a list that gets an item for each time that the host waits for the GPU."""
        syncs: list[object] = []
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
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
        """Record `work` without running it. Return a function that replays it, and the tensor that a replay fills."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a call to CUDA from any thread ends the capture, and the loader's thread pins memory.
        capturing = torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:  # a failed capture leaves its stream current
            result = work()
        return graph.replay, result


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    result: Tensor


class GraphedStep:
    """A GraphedStep calls `step` on rates and microbatches, and replays it for each shape that has had its warm-up.

    `owners` are the modules and other objects whose attributes the step might change.
    """

    def __init__(self, step: Step, owners: Sequence[object], recorder: Recorder) -> None:
        self.step, self.owners, self.recorder = step, owners, recorder
        self.why_eager: str | None = None  # once it is set, no graph is replayed any more
        self._graphs: dict[object, _Graph] = {}
        self._warm_steps: Counter[object] = Counter()

    def __call__(self, rates: Tensor, microbatches: Sequence[Batch]) -> Tensor:
        """Take the step. Its result is valid until the next call."""
        tensors, eager = _flat(rates, microbatches), partial(self.step, rates, microbatches)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if self.why_eager is not None or (shapes not in self._graphs and len(self._graphs) == MAX_GRAPHS):
            return eager()
        if self._warm_steps[shapes] < WARM_UP_STEPS:
            self._warm_steps[shapes] += 1
            return self._warm_up(eager, rates.device, is_last=self._warm_steps[shapes] == WARM_UP_STEPS)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(rates, microbatches)
        graph = self._graphs[shapes]
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.replay()
        return graph.result

    def _warm_up(self, eager: Callable[[], Tensor], device: torch.device, is_last: bool) -> Tensor:
        """Take an eager step, and look for what a replay would miss. `is_last` marks this shape's last warm-up."""
        count, generators = self._warm_steps.total(), _host_generators()
        if count > WARM_UP_STEPS:
            self._before = self._attributes(device)
        with self.recorder.warming_up(), _choosing_for_a_graph(), ExitStack() as stack:
            # A shape's first steps may try kernels and build constants, which waits for the GPU.
            syncs = stack.enter_context(self.recorder.counting_syncs()) if is_last else []
            result = eager()
        after = self._attributes(device)
        if count < WARM_UP_STEPS:  # the run's first steps may set attributes up
            self._before = after  # so that the next batch's preparation is watched too
        changed = [name for (n, name), leaves in after.items() if not _is_same(leaves, self._before.get((n, name)))]
        if syncs:
            self.why_eager = "it waits for the GPU, as .item() and boolean indexing do"
        elif is_last and generators != _host_generators():
            self.why_eager = "it draws random numbers on the host"
        elif changed:
            self.why_eager = f"it changes {changed[0]} in Python"
        return result

    def _capture(self, rates: Tensor, microbatches: Sequence[Batch]) -> _Graph:
        rates, microbatches = rates.clone(), [Batch(*map(torch.clone, batch.tensors())) for batch in microbatches]
        try:
            with _choosing_for_a_graph():
                replay, result = self.recorder.capture(lambda: self.step(rates, microbatches))
        except Exception as error:  # torch may leave its random generator in capture, so the run cannot go on
            raise InputError(
                f"The step could not be captured as a CUDA graph ({first_line(error)}). Set trainer.cuda_graph=false."
            ) from error
        return _Graph(replay, _flat(rates, microbatches), result)

    def _attributes(self, device: torch.device) -> dict[tuple[int, str], list[Any]]:
        return {
            (number, f"{type(owner).__name__}.{name}"): _leaves(value, device, MAX_DEPTH)
            for number, owner in enumerate(self.owners)
            for name, value in vars(owner).items()
        }


def pad_to_few_lengths(batch: Batch, length: int, longest: int, *, has_tags: bool = False) -> Batch:
    """Pad a batch of `length` tokens at its end, to the next of 32, 48, 64, 96, 128 and so on, or to `longest`."""
    power = max(next_power_of_2(length), MIN_PADDED_LENGTH)
    between = max(power * 3 // 4, MIN_PADDED_LENGTH)
    extra = min(between if length <= between else power, longest) - length
    per_token = batch.inputs.shape[1] // length  # audio has several samples in a token
    inputs = F.pad(batch.inputs, (0, 0) * (batch.inputs.ndim - 2) + (0, extra * per_token))
    mask = torch.ones(batch.size, length, dtype=torch.bool) if batch.mask is None else batch.mask
    targets = F.pad(batch.targets, (0, extra), value=IGNORE_INDEX) if has_tags else batch.targets
    return Batch(inputs, targets, F.pad(mask, (0, extra)))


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
    """Return the parts of `value` to compare before and after a step, so that a change in place is noticed too."""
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
