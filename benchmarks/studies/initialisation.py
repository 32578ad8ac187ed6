"""Before any training, does ESS grow with TSS for GLA, for its S6 gate and for Mamba?"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

import ess
import zoo
from benchmarks.studies.harness import AUDIT_INPUTS, Row, Study, grouped, panels
from benchmarks.studies.inference import claim, mean_of

LAYERS: dict[str, dict[str, Any]] = {
    "gla": {"name": "gla"},
    **{f"s6, α={alpha}": {"name": "gla", "gate": "s6", "s6_alpha": alpha} for alpha in (1, 16, 256)},
    "mamba": {"name": "mamba"},
}
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"dim": 8, "length": 16, "states": (2, 4), "seeds": (0, 1)},
    "cpu": {"dim": 64, "length": 256, "states": (2, 4, 8, 16, 32, 64), "seeds": (0, 1, 2, 3, 4)},
    "paper": {"dim": 256, "length": 2048, "states": (4, 8, 16, 32, 64, 128, 256), "seeds": (0, 1, 2, 3, 4)},
}


def measure(label: str, state: int, seed: int, dim: int, length: int) -> Row:
    torch.manual_seed(seed)
    options = dict(LAYERS[label])
    layer = zoo.create_mixer(options.pop("name"), dim=dim, state_size=state, **options)
    cuts = range(length // 4, 3 * length // 4 + 1, length // 8)  # away from the ends, where the ceiling falls
    report = ess.audit(layer, torch.randn(AUDIT_INPUTS, length, dim), cuts=cuts, channels=16)
    return {
        "layer": label,
        "tss": state,
        "seed": seed,
        "entropy": report.average(),
        "tolerance": report.average("tolerance"),
    }


def exponents(rows: list[Row]) -> np.ndarray:
    """For each seed, the `k` of ESS ∝ TSSᵏ."""
    points = ([[row["tss"], row["entropy"]] for row in group] for group in grouped(rows, "seed").values())
    return np.array([np.polyfit(*np.log(pairs).T, 1)[0] for pairs in points])


def main() -> None:
    study = Study("initialisation", __doc__, SCALES)
    size = study.size
    cases = product(LAYERS, size["states"], size["seeds"])
    rows = study.collect({str(case): partial(measure, *case, size["dim"], size["length"]) for case in cases})
    layers = grouped(rows, "layer")
    slopes = {label: exponents(group) for label, group in layers.items()}
    findings = {f"exponent of {label}": mean_of(slope) for label, slope in slopes.items()}
    findings |= {f"gla grows faster than {n}": claim(mean_of(slopes["gla"] - slopes[n])) for n in list(LAYERS)[1:]}
    figure, axes = panels(2)
    for panel, key in zip(axes, ("entropy", "tolerance"), strict=True):
        panel.plot(size["states"], size["states"], ":", color="grey", label="ESS = TSS")
        for label, group in layers.items():
            means = [np.mean([row[key] for row in seeds]) for seeds in grouped(group, "tss").values()]
            panel.loglog(size["states"], means, "o-", ms=3, base=2, label=label)
        panel.set(xlabel="TSS", ylabel=f"{key}-ESS")
    axes[0].legend(fontsize=8)
    study.conclude(findings, figure)


if __name__ == "__main__":
    main()
