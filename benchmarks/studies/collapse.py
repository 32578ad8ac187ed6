"""Does a small state saturate? Do learned decays collapse on hard recall, and does the decay penalty cure that?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.studies.harness import Row, Study, grid, grouped, panels, scatter
from benchmarks.studies.inference import claim, mean_of
from benchmarks.studies.prediction import measure
from zoo.leaderboard.cells import Job

PENALTY = "trainer.decay_penalty"
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"vocab": 16, "pairs": 3, "dim": 8, "states": (2, 4), "steps": 2, "seeds": (0,), "weights": (0, 1)},
    "cpu": {"vocab": 128, "pairs": 24, "dim": 32, "states": (2, 32), "steps": 3000, "seeds": (0, 1, 2)},
    "paper": {"vocab": 8192, "pairs": 256, "dim": 256, "states": (4, 64), "steps": 50_000, "seeds": (0, 1, 2)},
}
WEIGHTS = (0, 0.03, 1)


def jobs(scale: str) -> list[Job]:
    size = SCALES[scale]
    small, ample = size["states"]
    task = {"task": "mqar", "task.vocab": size["vocab"], "task.pairs": size["pairs"], "task.length": 4 * size["pairs"]}
    task["model.dim"] = size["dim"]
    cases = [("la", small, 0), ("la", ample, 0)]
    cases += [(name, ample, weight) for name in ("wla", "gla") for weight in size.get("weights", WEIGHTS)]
    return [
        job
        for name, state, weight in cases
        for job in grid(
            {name: {"mixer.state_size": state}}, {"hard": task | {PENALTY: weight}}, size["steps"], size["seeds"]
        )
    ]


def cases(rows: Sequence[Row]) -> dict[str, list[Row]]:
    for row in rows:
        row["case"] = f"{row['mixer']} {row['mixer.state_size']}" + (f", λ={row[PENALTY]:g}" if row[PENALTY] else "")
        row["share"] = row["entropy"] / row["ceiling"]
    return grouped(rows, "case")


def findings(rows: Sequence[Row], scale: str) -> dict[str, Any]:
    by_case, (small, ample) = cases(rows), SCALES[scale]["states"]

    def gain(case: str, over: str, key: str) -> dict[str, Any]:
        others = {row["seed"]: row for row in by_case.get(over, ())}
        pairs = [(row, others[row["seed"]]) for row in by_case.get(case, ()) if row["seed"] in others]
        return claim(mean_of([one[key] - other[key] for one, other in pairs]))

    found: dict[str, Any] = {
        case: {key: mean_of([row[key] for row in group]) for key in ("accuracy", "entropy", "share", "slow_decays")}
        | {"readings": [row["readings"] for row in group], "improving": sum(bool(row["improving"]) for row in group)}
        for case, group in by_case.items()
    }
    found["a small state is nearer its ceiling"] = gain(f"la {small}", f"la {ample}", "share")
    for case, (row, *_) in by_case.items():
        if row["mixer"] != "la":
            better, worse = (case, f"{row['mixer']} {ample}") if row[PENALTY] else (f"la {ample}", case)
            found[f"{better} is above {worse}"] = {key: gain(better, worse, key) for key in ("entropy", "accuracy")}
    return found


def draw(rows: Sequence[Row]) -> Figure:
    figure, (left, right) = panels(2)
    for n, (case, group) in enumerate(cases(rows).items()):
        points = [row["share"] for row in group], [row["accuracy"] for row in group]
        scatter(left, group, *points, f"C{n}")
        steps, entropy, _ = np.mean([row["curve"] for row in group], axis=0).T
        right.plot(steps, entropy, color=f"C{n}", label=case)
    for threshold in (0.1, 0.7):
        left.axvline(threshold, color="grey", linestyle=":")
    left.set(xlabel="ESS over its ceiling; collapsed left, saturated right", ylabel="accuracy", xlim=(0, 1))
    right.set(xlabel="step", ylabel="ESS per channel")
    figure.legend(loc="outside lower center", ncols=4, title="mixer, state size and penalty; hollow: still improving")
    return figure


def main() -> None:
    study = Study("collapse", __doc__)
    rows = study.train(jobs(study.scale), measure)
    study.conclude(findings(rows, study.scale), draw(rows))


if __name__ == "__main__":
    main()
