"""In a stack of GLA with one attention layer, does attention in the first layer have a low ESS and hurt recall?"""

from typing import Any

import numpy as np

import ess
from benchmarks.studies.harness import Row, Study, grid, grouped, model_and_inputs, panels, scatter
from benchmarks.studies.inference import claim, mean_of
from zoo.training.run_folder import Result

SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"depth": 2, "vocab": 16, "pairs": 3, "dim": 8, "state": 2, "steps": 2, "seeds": (0,)},
    "cpu": {"depth": 4, "vocab": 128, "pairs": 16, "dim": 32, "state": 2, "steps": 2500, "seeds": (0, 1, 2)},
    "paper": {"depth": 8, "vocab": 8192, "pairs": 256, "dim": 128, "state": 16, "steps": 50_000, "seeds": (0, 1, 2)},
}


def measure(result: Result) -> Row:
    stack = result.mixer.split("+")
    report = ess.audit(*model_and_inputs(result))
    return {
        "place": stack.index("attention") if "attention" in stack else None,
        "max_ess": [row["max"] for row in report.summary()],
    }


def main() -> None:
    study = Study("hybrids", __doc__)
    size = SCALES[study.scale]
    layers = range(size["depth"])
    stacks = {str(place): ["attention" if n == place else "gla" for n in layers] for place in (*layers, None)}
    mixers = {label: {"mixer": stack, "mixer.state_size": size["state"]} for label, stack in stacks.items()}
    task = {"task": "mqar", "task.vocab": size["vocab"], "task.pairs": size["pairs"], "task.length": 4 * size["pairs"]}
    rows = study.train(grid(mixers, {"mqar": task | {"model.dim": size["dim"]}}, size["steps"], size["seeds"]), measure)
    for row in rows:
        row["attention_ess"] = np.nan if row["place"] is None else row["max_ess"][row["place"]]

    keys = {"accuracy": "accuracy", "attention_ess": "max ESS of the attention layer"}
    findings: dict[str, Any] = {
        "no attention" if place is None else f"attention in layer {place}": {
            **{key: mean_of([row[key] for row in group]) for key in keys},
            "improving": sum(bool(row["improving"]) for row in group),
        }
        for place, group in grouped(rows, "place").items()
    }
    figure, axes = panels(2)
    for panel, (key, label) in zip(axes, keys.items(), strict=True):
        gains = [
            np.mean([row[key] for row in runs if row["place"]]) - first[key]
            for runs in grouped(rows, "seed").values()
            for first in runs
            if first["place"] == 0
        ]
        findings[f"{key} is higher with attention later than first"] = claim(mean_of(gains))
        places = ["none" if row["place"] is None else str(row["place"]) for row in rows]
        scatter(panel, rows, places, [row[key] for row in rows], "C0")
        panel.set(xlabel="the attention layer; hollow: still improving", ylabel=label)
    study.conclude(findings, figure)


if __name__ == "__main__":
    main()
