"""Time the mixers in turns, length by length. A mixer that cannot be timed gets a row that says why."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from zoo.bench.options import Contender, Phase, Plan
from zoo.bench.phases import PHASES, Work
from zoo.bench.rows import Row, Status
from zoo.mixers import Mixer
from zoo.runs.model import count_parameters
from zoo.utils.errors import InputError, first_line, is_out_of_memory
from zoo.utils.profiling import median_ms

SAFE_LENGTH = 2048  # lengths up to this are tried with no forecast of their time
MAX_GROWTH = 4  # from one length to the next, for a forecast to hold


class Pace(NamedTuple):
    """A Pace holds how long a pass over one sequence of this length took."""

    length: int
    seconds: float


class NotTimedError(Exception):
    """A mixer is left out of one measurement, for a reason that is no fault of its code."""

    def __init__(self, status: Status, note: str) -> None:
        super().__init__(note)
        self.status = status


def measure(plan: Plan) -> Iterator[list[Row]]:
    """Yield the mixers' rows for each length and phase, from the shortest length up."""
    paces: dict[tuple[str, Phase], list[Pace]] = defaultdict(list)
    for length in with_probes(plan.options.lengths):
        for phase in plan.options.phases:
            rows, works = [], {}
            for contender in plan.contenders:
                rows.append(row := Row(contender.label, phase, length, plan.options.batch_at(length)))
                try:
                    works[row.mixer] = _prepare(contender, row, plan, paces[row.mixer, phase])
                except Exception as error:
                    _leave_out(row, error)
            if length in plan.options.lengths:
                _time_in_turns([row for row in rows if row.status == "timed"], works, plan.options.seconds)
                yield rows


def with_probes(lengths: Sequence[int]) -> list[int]:
    """Add shorter lengths where a gap is wide.

    They are not reported. Their times show which mixers would take hours at the next length.
    """
    tried: list[int] = []
    for length in lengths:
        steps, reach = [length], MAX_GROWTH * tried[-1] if tried else 0
        while steps[-1] > max(reach, SAFE_LENGTH):
            steps.append(math.ceil(steps[-1] / MAX_GROWTH))
        tried += reversed(steps)
    return tried


def forecast_seconds(paces: Sequence[Pace], length: int) -> float:
    """Extrapolate the time at `length` from the last two paces. It grows at least linearly, at most quadratically."""
    if not paces:
        return 0
    last, power = paces[-1], 1.0
    if len(paces) > 1:
        power = math.log(last.seconds / paces[-2].seconds) / math.log(last.length / paces[-2].length)
    return last.seconds * (length / last.length) ** min(max(power, 1), 2)


def _prepare(contender: Contender, row: Row, plan: Plan, paces: list[Pace]) -> Work:
    """Build the mixer and warm it up, and add its pace to `paces`."""
    seconds, most = row.batch_size * forecast_seconds(paces, row.length), plan.options.max_seconds
    if seconds > most:
        raise NotTimedError("too slow", f"A pass would take about {seconds:,.1f} s, and max_seconds is {most:g}.")
    build = contender.build if row.phase == "training" else partial(_build_causal, contender)
    mixer = build(plan.dim, row.length).to(plan.device)
    row.params, row.causal = count_parameters(mixer), mixer.causal
    work = PHASES[row.phase](mixer, torch.randn(row.batch_size, row.length, plan.dim, device=plan.device), plan.dtype)
    paces.append(Pace(row.length, work.seconds / row.batch_size))
    return work


def _build_causal(contender: Contender, dim: int, length: int) -> Mixer:
    try:
        mixer = contender.build(dim, length, **({"causal": True} if "causal" in contender.spec else {}))
    except ValueError as error:
        raise NotTimedError("cannot decode", str(error)) from error
    if not mixer.causal:
        raise NotTimedError("cannot decode", "The mixer reads later tokens, even when it is asked to be causal.")
    return mixer


def _time_in_turns(rows: Sequence[Row], works: dict[str, Work], seconds: float) -> None:
    def take_turn(row: Row) -> None:
        try:
            if row.status == "timed":
                works[row.mixer].call()
        except Exception as error:  # the other mixers now hold memory too
            _leave_out(row, error)

    times = median_ms({row.mixer: partial(take_turn, row) for row in rows}, warm_up=0, seconds=seconds)
    for row in rows:
        if row.status == "timed":
            work = works[row.mixer]
            row.ms = times[row.mixer] / (work.positions if row.phase == "decoding" else 1)
            row.peak_mib = work.peak_bytes / 2**20


def _leave_out(row: Row, error: Exception) -> None:
    if isinstance(error, NotTimedError):
        row.status = error.status
    else:
        row.status = "out of memory" if is_out_of_memory(error) else "failed"
    row.note = str(error) if isinstance(error, NotTimedError | InputError) else first_line(error)
