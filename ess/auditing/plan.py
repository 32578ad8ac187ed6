"""Choose which channels and cuts of an operator to measure, and by which method.

Costs come from a fixed model of two CPU cores and never from a clock, so a plan is reproducible.
"""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from ess.errors import AuditError
from ess.operators import Operator, StateSpace
from ess.operators.base import Direction
from ess.reporting.measurement import Method
from ess.spectra.block_maps import has_block_map
from ess.spectra.cuts import Cuts, crossing, distinct_cuts, middle_cuts, real_spans, sampled_cuts
from ess.spectra.exact import bytes_per_channel

ALL = 10**9
# (channels, cuts), from everything down to the least that is ever measured. An even number of cuts is exact for a
# curve that rises and falls as the ceiling does, whatever their offset.
SAMPLES = ((ALL, ALL), (ALL, 64), (ALL, 32), (ALL, 16), (32, 16), (32, 8), (16, 8), (16, 4), (8, 4), (4, 4))
WINDOWS = (4096, 2048, 1024, 768, 512, 384, 256, 128, 64, 32)
ESTIMATE_SECONDS_PER_POSITION = 3.5e-5
MIN_ESTIMATE_BYTES_PER_POSITION = 4096


@dataclass(frozen=True)
class Request:
    """A Request holds what the user asked for. None leaves a choice to the planner."""

    cuts: Cuts | Literal["all"]
    channels: int | Literal["all"] | None
    method: Method | None
    tols: list[float]
    relative: bool
    memory: int
    seed: int


@dataclass(frozen=True)
class Plan:
    method: Method
    channels: list[int]
    cuts: list[int]
    window: int | None = None
    input_cuts: list[list[int]] | None = None  # where each input has its own sample of as many cuts


def make_plan(
    layer: str, op: Operator, direction: Direction, request: Request, seconds: float, most_seconds: float
) -> Plan:
    """Choose a method, and the largest sample of channels and cuts that fits in `seconds`.

    A method's smallest sample may take up to `most_seconds`. Beyond that, the plan falls back to the next method.
    """
    spans = real_spans(op)[: distinct_samples(op)]
    inside = Counter(span for span in spans if span[1] - span[0] > 1)
    longest = max(inside, key=lambda span: span[1] - span[0])
    all_cuts = list(range(min(inside)[0] + 1, max(end for _, end in inside)))
    if request.cuts is None or isinstance(request.cuts, str):
        fixed_cuts = None if request.cuts is None else all_cuts
    else:
        fixed_cuts = distinct_cuts(request.cuts, op.length)
    fixed_channels = ALL if request.channels == "all" else request.channels

    def plan(method: Method, sample: tuple[int, int], window: int | None = None) -> Plan:
        # To leave out a few channels would save little, and widen the interval much.
        wanted = fixed_channels or (ALL if 2 * op.groups <= 3 * sample[0] and sample != SAMPLES[-1] else sample[0])
        channels, count = _channels(op.groups, wanted, f"{request.seed} {layer}"), sample[1]
        if fixed_cuts or count >= longest[1] - longest[0] - 1:
            return Plan(method, channels, fixed_cuts or all_cuts, window)
        table = sampled_cuts(count, spans, request.seed) * (op.batch // len(spans))
        return Plan(method, channels, middle_cuts(count, *longest), window, table)

    def cost(candidate: Plan) -> tuple[float, int]:
        """Return the seconds for all inputs, and the bytes for one channel."""
        costs = {span: _cost_per_channel(op, direction, candidate, span) for span in inside}
        total = len(candidate.channels) * sum(inside[span] * own for span, (own, _) in costs.items())
        return total, max(size for _, size in costs.values())

    def fits(candidate: Plan, allowed: float) -> bool:
        total, size = cost(candidate)
        return total <= allowed and size <= request.memory

    smallest = [exact := plan("exact", SAMPLES[-1])]  # each method's smallest sample, in order of preference
    if has_block_map(op):
        estimated = plan("estimated", SAMPLES[-1])
        is_cheaper = cost(estimated) < cost(exact)
        smallest = [estimated, exact] if is_cheaper and not fits(exact, seconds) else [exact, estimated]
    if not isinstance(op, StateSpace):
        reach = min(op.length if op.reach is None else op.reach, longest[1] - longest[0])  # a wider one would be exact
        smallest += [plan("windowed", SAMPLES[-1], window) for window in WINDOWS if window < reach]
    if any(candidate.method == request.method for candidate in smallest):
        smallest = [candidate for candidate in smallest if candidate.method == request.method]
    possible = [candidate for candidate in smallest if fits(candidate, float("inf"))]
    if not possible:
        raise AuditError(
            f"Even the smallest measurement needs more than the budget of {request.memory:,} bytes. Raise memory."
        )
    least = next((candidate for candidate in possible if fits(candidate, most_seconds)), possible[-1])
    candidates = (plan(least.method, sample, least.window) for sample in SAMPLES)
    return next((candidate for candidate in candidates if fits(candidate, seconds)), least)


def _channels(groups: int, count: int, seed: str) -> list[int]:
    """Draw one channel from each of `count` equal ranges, since many layers order their channels by decay.

    Every channel is equally likely. Each layer needs a seed of its own, or the layers' errors would add up.
    """
    if groups <= count:
        return list(range(groups))
    draw = random.Random(seed)
    turn, bounds = draw.randrange(groups), [k * groups // count for k in range(count + 1)]
    return sorted((turn + draw.randrange(low, high)) % groups for low, high in pairwise(bounds))


def distinct_samples(op: Operator) -> int:
    """Count the samples that need measuring: 1 if every sample has the same matrices, and otherwise all."""
    return 1 if op.mask is None and all(len(tensor) == 1 for tensor in op.tensors()) else op.batch


def _cost_per_channel(op: Operator, direction: Direction, plan: Plan, span: tuple[int, int]) -> tuple[float, int]:
    """Estimate the seconds and bytes for one channel of an input whose real tokens lie in `span`."""
    (start, end), length = span, op.length
    cuts = middle_cuts(len(plan.cuts), start, end) if plan.input_cuts else [c for c in plan.cuts if start < c < end]
    if not cuts:
        return 0.0, 0
    if plan.method == "estimated":
        return len(cuts) * ESTIMATE_SECONDS_PER_POSITION * length, MIN_ESTIMATE_BYTES_PER_POSITION * length
    size = bytes_per_channel(op, cuts, direction, plan.window, span)
    if isinstance(op, StateSpace):
        per_position = 6e-8 if op.is_diagonal else 6e-8 + 2e-8 * op.state_size
        return op.state_size * (per_position * length + 4e-7 * len(cuts) * op.state_size), size
    seconds = 0.0
    for cut in cuts:
        rows, columns = (
            part.stop - part.start for part in crossing(end, cut, direction, plan.window or op.reach, start)
        )
        svd = 1e-5 + rows * columns * (4e-8 + 2e-10 * min(rows, columns))
        seconds += svd + 1e-8 * op.block_footprint(rows, columns)
    return seconds, size
