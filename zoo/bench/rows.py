"""Hold what `zoo bench` finds for each mixer, phase and length, and write it as CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from zoo.bench.options import Phase, Plan
from zoo.utils.formatting import not_a_formula
from zoo.utils.profiling import hardware
from zoo.utils.words import as_words

Status = Literal["timed", "cannot decode", "out of memory", "too slow", "failed"]


@dataclass
class Row:
    """A Row holds one measurement. Unless its status is `timed`, it has a note that says why, and no figures."""

    mixer: str
    phase: Phase
    length: int
    batch_size: int
    status: Status = "timed"
    note: str = ""
    ms: float | None = None  # of a pass over the batch, or in decoding of one position of it
    peak_mib: float | None = None
    params: int | None = None
    causal: bool | None = None

    @property
    def us_per_token(self) -> float | None:
        """Return the microseconds for each token of the batch."""
        tokens = self.batch_size * (1 if self.phase == "decoding" else self.length)
        return None if self.ms is None else 1000 * self.ms / tokens


def as_csv(rows: Sequence[Row], plan: Plan) -> str:
    """Return the text of `bench.csv`. Each line has all that its figures depend on."""
    shared = {"dim": plan.dim, "dtype": str(plan.dtype).removeprefix("torch."), "hardware": hardware(plan.device.type)}
    options = {}
    for label, spec, has_own_seq_len in plan.contenders:
        varying = ("causal",) if has_own_seq_len else ("causal", "seq_len")
        options[label] = " ".join(as_words({key: value for key, value in spec.options.items() if key not in varying}))
    own = (
        "mixer",
        "phase",
        "length",
        "batch_size",
        "status",
        "ms",
        "us_per_token",
        "peak_mib",
        "note",
        "params",
        "causal",
    )
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*own, *shared, "options"])
    for row in rows:
        writer.writerow(map(_cell, [*(getattr(row, name) for name in own), *shared.values(), options[row.mixer]]))
    return stream.getvalue()


def _cell(value: Any) -> Any:
    return f"{value:.5g}" if isinstance(value, float) else not_a_formula(value)
