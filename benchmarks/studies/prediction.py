"""Does ESS predict accuracy better than TSS, the parameter count and a count of slow decays?

Each predictor is a layer's total over channels, forward, divided by the number of items to remember. That division
alone predicts much, so two baselines know nothing of what was learned: the channels, and ESS before training.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.studies import sweep
from benchmarks.studies.harness import SOLVED, STUCK_BELOW, Row, Study, grouped, panels, scatter, skill
from benchmarks.studies.inference import bootstrap, claim, lead, mean_of, spearman

PAPER_DROPS_ATTENTION_ABOVE = 0.95
TOTALS: dict[str, Callable[[Row], float]] = {
    "ESS": lambda row: row["entropy"] * row["channels"],
    "TSS": lambda row: row["tss"] * row["channels"],
    "parameters": lambda row: row["params"],
    "channels": lambda row: row["channels"],
    "untrained ESS": lambda row: row["entropies"][0] * row["channels"],
    "tolerance-ESS": lambda row: row["tolerance"] * row["channels"],
}
FOR_RECURRENCES: dict[str, Callable[[Row], float]] = {
    "slow decays": lambda row: row["slow_decays"] * row["channels"],
    "causal ESS": lambda row: row["causal"] * row["channels"],
}


def items(row: Row) -> int:
    return row.get("task.pairs") or row["task.tokens"]


def compare(rows: Sequence[Row], *controls: Callable[[Row], float]) -> dict[str, Any]:
    """Each predictor's Spearman correlation with skill on the test split, and the lead of ESS over it."""
    found: dict[str, Any] = {}
    totals = TOTALS | (FOR_RECURRENCES if all(row["mixer"] in sweep.RECURRENT for row in rows) else {})
    for name, total in totals.items():
        table = [
            [TOTALS["ESS"](row) / items(row), total(row) / items(row), skill(row), *(of(row) for of in controls)]
            for row in rows
        ]
        found[name] = bootstrap(lambda _, *columns: spearman(*columns), table)
        if name != "ESS":
            found[f"ESS over {name}"] = claim(bootstrap(lead, table))
    return found


def findings(rows: Sequence[Row], equal_budget: Sequence[Row], copying: Sequence[Row]) -> dict[str, Any]:
    def of(*names: str) -> list[Row]:
        return [row for row in rows if row["mixer"] in names]

    def is_mixer(name: str) -> Callable[[Row], float]:
        return lambda row: row["mixer"] == name

    found = {
        "MQAR runs": _census(rows),
        "copying runs": _census(copying),
        "all runs": compare(rows),
        "the paper's filter": compare([row for row in rows if not _is_dropped(row["mixer"], row["accuracy"])]),
        "runs that converged": compare([row for row in rows if row["converged"]]),
        "an equal budget": compare(equal_budget),
        "controlling for the pairs": compare(rows, items),
        "for pairs, width and mixer": compare(
            rows, items, lambda row: row["model.dim"], *map(is_mixer, grouped(rows, "mixer"))
        ),
        "the paper's mixers": compare(of("la", "wla", "gla", "attention")),
        "recurrences": compare(of(*sweep.RECURRENT)),
        "long convolutions": compare(of("orchid", "hyena", "m2")),
        "selective copying": compare(copying),
    }
    for name, filtered in (("every checkpoint", False), ("every checkpoint, the paper's filters", True)):
        runs = [points for row in rows if (points := _checkpoints(row, filtered))]
        found[name] = {"ESS over TSS": claim(bootstrap(lead, runs))}
    found["ESS rises with accuracy in a run"] = {
        name: claim(mean_of([r for row in group if not np.isnan(r := spearman(*_curve(row)))]))
        for name, group in grouped(rows, "mixer").items()
    }
    return found


def _census(rows: Sequence[Row]) -> dict[str, int]:
    solved, stuck = sum(skill(row) >= SOLVED for row in rows), sum(skill(row) <= STUCK_BELOW for row in rows)
    converged = sum(row["converged"] for row in rows)
    return {"solved": solved, "settled": converged - solved, "moving": len(rows) - converged - stuck, "stuck": stuck}


def _is_dropped(mixer: str, accuracy: float) -> bool:
    return mixer == "attention" and accuracy > PAPER_DROPS_ATTENTION_ABOVE


def _curve(row: Row) -> tuple[np.ndarray, np.ndarray]:
    """ESS and validation accuracy, from the untrained model on."""
    return np.array(row["entropies"]), np.array(
        [row["untrained_accuracy"], *(v["accuracy"] for v in row["validation"])]
    )


def _checkpoints(row: Row, filtered: bool) -> list[list[float]]:
    scale = row["channels"] / items(row)
    return [
        [entropy * scale, row["tss"] * scale, skill(row, accuracy)]
        for n, (entropy, accuracy) in enumerate(zip(*_curve(row), strict=True))
        if not filtered or (n and not _is_dropped(row["mixer"], accuracy))
    ]


def draw(rows: Sequence[Row], copying: Sequence[Row]) -> Figure:
    figure, axes = panels(6, rows=2)
    scatters = [(rows, name, "MQAR") for name in ("ESS", "TSS", "parameters")]
    scatters += [(copying, name, "copying") for name in ("ESS", "TSS")]
    for panel, (shown, name, task) in zip(axes, scatters, strict=False):
        for n, (mixer, group) in enumerate(grouped(shown, "mixer").items()):
            points = [TOTALS[name](row) / items(row) for row in group], list(map(skill, group))
            scatter(panel, group, *points, f"C{n}", s=18, label=mixer)
        panel.set(xscale="log", xlabel=f"{name} per item", ylabel=f"skill at {task}")
    for n, group in enumerate(grouped(rows, "mixer").values()):
        for entropy, accuracy in map(_curve, group):
            axes[-1].plot(entropy / entropy[0], accuracy, color=f"C{n}", lw=0.6, alpha=0.6)
    axes[-1].set(xlabel="ESS over its initial value, during training", ylabel="MQAR accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    figure.suptitle("Skill is 0 for guessing and 1 for every answer. A hollow point has not converged.")
    return figure


def main() -> None:
    study = Study("prediction", __doc__, sweep.SCALES)
    equal_budget, rows = sweep.train_to_convergence(study, sweep.mqar_jobs)
    _, copying = sweep.train_to_convergence(study, sweep.copying_jobs)
    study.conclude(findings(rows, equal_budget, copying), draw(rows, copying))


if __name__ == "__main__":
    main()
