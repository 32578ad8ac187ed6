"""Which channels and cuts of an operator to measure, and how.

Costs come from a fixed model of two CPU cores and never from a clock, so a plan is reproducible.
"""

import random
from dataclasses import dataclass
from typing import Literal

from ess.errors import AuditError
from ess.operators import Operator, Recurrence
from ess.operators.base import Direction
from ess.spectra.block_maps import has_block_map
from ess.spectra.cuts import Cuts, checked_cuts, crossing, even_cuts, real_span
from ess.spectra.exact import bytes_per_channel

Method = Literal["exact", "estimated", "windowed"]

ALL = 10**9
# (channels, cuts), from everything down to the least that is ever measured.
SAMPLES = ((ALL, ALL), (ALL, 64), (ALL, 32), (32, 32), (16, 32), (16, 16), (8, 16), (8, 7), (4, 7), (4, 3))
WINDOWS = (4096, 2048, 1024, 768, 512, 384, 256, 128, 64, 32)
ESTIMATE_SECONDS_PER_POSITION = 3.5e-5
MIN_ESTIMATE_BYTES_PER_POSITION = 4096


@dataclass(frozen=True)
class Request:
    """What the user asked for; None leaves the choice to the planner."""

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


def make_plan(op: Operator, direction: Direction, request: Request, seconds: float, most_seconds: float) -> Plan:
    """Aim at `seconds`. Up to `most_seconds` may go to the smallest sample before the method gives way."""
    start, end = real_span(op)
    if request.cuts is None or isinstance(request.cuts, str):
        fixed_cuts = None if request.cuts is None else even_cuts(ALL, start, end)
    else:
        fixed_cuts = sorted(set(checked_cuts(request.cuts, op.length)))
        if not fixed_cuts:
            raise AuditError("cuts needs at least one position.")
    fixed_channels = ALL if request.channels == "all" else request.channels
    shuffled = random.Random(request.seed).sample(range(op.groups), op.groups)

    def plan(method: Method, sample: tuple[int, int], window: int | None = None) -> Plan:
        channels = sorted(shuffled[: fixed_channels or sample[0]])
        return Plan(method, channels, fixed_cuts or even_cuts(sample[1], start, end), window)

    def fits(candidate: Plan, allowed: float) -> bool:
        cost, size = _cost_per_channel(op, direction, candidate)
        return distinct_samples(op) * len(candidate.channels) * cost <= allowed and size <= request.memory

    smallest = [exact := plan("exact", SAMPLES[-1])]  # each method's smallest sample, in order of preference
    if has_block_map(op):
        estimated = plan("estimated", SAMPLES[-1])
        is_cheaper = _cost_per_channel(op, direction, estimated) < _cost_per_channel(op, direction, exact)
        smallest = [estimated, exact] if is_cheaper and not fits(exact, seconds) else [exact, estimated]
    if not isinstance(op, Recurrence):
        reach = op.length if op.reach is None else min(op.reach, op.length)  # a wider window would be exact
        smallest += [plan("windowed", SAMPLES[-1], window) for window in WINDOWS if window < reach]
    if any(candidate.method == request.method for candidate in smallest):
        smallest = [candidate for candidate in smallest if candidate.method == request.method]
    possible = [candidate for candidate in smallest if fits(candidate, float("inf"))]
    if not possible:
        raise AuditError(
            f"Its smallest piece of work needs more than the budget of {request.memory:,} bytes. Raise memory."
        )
    least = next((candidate for candidate in possible if fits(candidate, most_seconds)), possible[-1])
    candidates = (plan(least.method, sample, least.window) for sample in SAMPLES)
    return next((candidate for candidate in candidates if fits(candidate, seconds)), least)


def distinct_samples(op: Operator) -> int:
    """1 where every sample has the same matrices."""
    return 1 if op.mask is None and all(len(tensor) == 1 for tensor in op.tensors()) else op.batch


def _cost_per_channel(op: Operator, direction: Direction, plan: Plan) -> tuple[float, int]:
    """Seconds and bytes."""
    length = op.length
    if plan.method == "estimated":
        return len(plan.cuts) * ESTIMATE_SECONDS_PER_POSITION * length, MIN_ESTIMATE_BYTES_PER_POSITION * length
    size = bytes_per_channel(op, plan.cuts, direction, plan.window)
    if isinstance(op, Recurrence):
        return op.state_size * (6e-8 * length + 4e-7 * len(plan.cuts) * op.state_size), size
    seconds = 0.0
    for cut in plan.cuts:
        rows, columns = (part.stop - part.start for part in crossing(length, cut, direction, plan.window or op.reach))
        svd = 1e-5 + rows * columns * (4e-8 + 2e-10 * min(rows, columns))
        seconds += svd + 1e-8 * op.block_footprint(rows, columns)
    return seconds, size
