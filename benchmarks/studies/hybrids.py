"""In a stack of GLA with one attention layer, does attention in the first layer have a low ESS and hurt recall?

A short convolution lets one attention layer recall by itself, so the stacks are trained with one and without.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ess
from benchmarks.studies.harness import SOLVED, Row, Study, grid, grouped, model_and_inputs, panels, scatter, skill
from benchmarks.studies.inference import claim, mean_of
from zoo.runs.folder import Result

SHORT_CONV = "mixer.short_conv"
ARMS = {0: "without a short convolution", 3: "with a short convolution"}
SHOWN = {"accuracy": "accuracy", "attention_ess": "max ESS of the attention layer"}
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"depth": 2, "vocab": 16, "pairs": 3, "dim": 8, "state": 2, "steps": 2, "seeds": (0,)},
    "cpu": {"depth": 4, "vocab": 64, "pairs": 16, "dim": 32, "state": 2, "steps": 2000, "seeds": (0, 1, 2)},
    "paper": {"depth": 8, "vocab": 8192, "pairs": 256, "dim": 128, "state": 16, "steps": 50_000, "seeds": (0, 1, 2)},
}


def measure(result: Result) -> Row:
    stack = result.mixer.split("+")
    peaks = [row["max"] for row in ess.audit(*model_and_inputs(result)).summary()]
    place = stack.index("attention") if "attention" in stack else None
    return {"place": place, "max_ess": peaks, "attention_ess": None if place is None else peaks[place]}


def findings(rows: Sequence[Row]) -> dict[str, Any]:
    """Of one arm."""
    found: dict[str, Any] = {
        "no attention" if place is None else f"attention in layer {place}": {
            **{key: mean_of([row[key] for row in group if row[key] is not None]) for key in SHOWN},
            "converged": sum(row["converged"] for row in group),
        }
        for place, group in grouped(rows, "place").items()
    }
    for key in SHOWN:
        gains = [
            np.mean([row[key] for row in runs if row["place"]]) - first[key]
            for runs in grouped(rows, "seed").values()
            for first in runs
            if first["place"] == 0
        ]
        found[f"{key} is higher later than first"] = claim(mean_of(gains))
    if all(skill(row) >= SOLVED for row in rows if row["place"] is not None):
        found["accuracy is higher later than first"]["answer"] = "undecided, since every place solves the task"
    return found


def draw(rows: Sequence[Row]) -> Figure:
    figure, axes = panels(2)
    for panel, (key, label) in zip(axes, SHOWN.items(), strict=True):
        for n, (width, arm) in enumerate(grouped([row for row in rows if row[key] is not None], SHORT_CONV).items()):
            places = ["none" if row["place"] is None else str(row["place"]) for row in arm]
            scatter(panel, arm, places, [row[key] for row in arm], f"C{n}", marker="os"[n], label=ARMS[width])
        panel.set(xlabel="the attention layer; hollow: not converged", ylabel=label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def main() -> None:
    study = Study("hybrids", __doc__, SCALES)
    size, layers = study.size, range(study.size["depth"])
    stacks = [["attention" if n == place else "gla" for n in layers] for place in (*layers, None)]
    mixers = {
        f"{stack} {width}": {"mixer": stack, "mixer.state_size": size["state"], SHORT_CONV: width}
        for width in ARMS
        for stack in stacks
    }
    task = {"task": "mqar", "task.vocab": size["vocab"], "task.pairs": size["pairs"], "task.length": 4 * size["pairs"]}
    rows = study.train(grid(mixers, {"mqar": task | {"model.dim": size["dim"]}}, size["steps"], size["seeds"]), measure)
    study.conclude({ARMS[width]: findings(arm) for width, arm in grouped(rows, SHORT_CONV).items()}, draw(rows))


if __name__ == "__main__":
    main()
