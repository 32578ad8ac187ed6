"""Does ESS predict accuracy better than TSS, the parameter count and a count of slow decays?

Each predictor is a layer's total over channels, forward, divided by the number of items to remember.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import ess
from benchmarks.studies.harness import Row, Study, grid, grouped, model_and_inputs, panels, scatter
from benchmarks.studies.inference import bootstrap, claim, lead, mean_of, spearman
from zoo.leaderboard.cells import Job
from zoo.training.api import open_run
from zoo.training.batches import Data
from zoo.training.model import Model, build_model
from zoo.training.run_folder import Result, RunFolder

RECURRENT, OTHERS = ("la", "wla", "gla", "mamba"), ("attention", "orchid", "hyena", "m2")
SLOW_DECAY = 0.95
PAPER_DROPS_ATTENTION_ABOVE = 0.95
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"vocab": 16, "length": 12, "items": (3,), "dims": (8,), "states": (2,), "steps": 2},
    "cpu": {"vocab": 64, "length": 64, "items": (4, 8, 16), "dims": (16, 32), "states": (2, 4, 16), "steps": 4000},
    "paper": {
        **{"vocab": 8192, "length": 1024, "items": (16, 64, 128, 256), "dims": (64, 128, 256, 512)},
        **{"states": (8, 16, 32, 64), "steps": 50_000},
    },
}


def mqar_jobs(scale: str, names: Sequence[str] = RECURRENT + OTHERS) -> list[Job]:
    """The mixers without a state size get a further width in its place."""
    size, jobs = SCALES[scale], []
    for name in names:
        dims = size["dims"] if name in RECURRENT else (*size["dims"], 2 * size["dims"][-1])
        shared = {"task": "mqar", "task.vocab": size["vocab"], "task.length": size["length"]}
        tasks = {f"{n} {dim}": shared | {"task.pairs": n, "model.dim": dim} for n, dim in product(size["items"], dims)}
        jobs += grid(_sized(name, size["states"]), tasks, size["steps"])
    return jobs


def copying_jobs(scale: str) -> list[Job]:
    size = SCALES[scale]
    shared = {"task": "selective_copy", "task.length": size["length"], "model.dim": size["dims"][-1]}
    tasks = {str(n): shared | {"task.tokens": n} for n in size["items"][:2]}
    ends = (size["states"][0], size["states"][-1])
    mixers = {label: options for name in RECURRENT + OTHERS for label, options in _sized(name, ends).items()}
    return grid(mixers, tasks, size["steps"])


def _sized(name: str, states: Sequence[int]) -> dict[str, dict[str, Any]]:
    if name not in RECURRENT:
        return {name: {}}
    return {f"{name} {state}": {"mixer": name, "mixer.state_size": state} for state in states}


def measure(result: Result) -> Row:
    model, inputs = model_and_inputs(result)
    report = ess.audit(model, inputs)
    history = RunFolder(result.path).read_metrics()
    start = _untrained_accuracy(result)
    return {
        **{metric: report.average(metric) for metric in ("entropy", "causal", "tss", "ceiling")},
        "channels": round(report.total() / report.average()),
        "slow_decays": _slow_decays(model, inputs),
        "readings": list(map(report.reading, report.main_branches("forward"))),
        "curve": [
            [entry["step"], entry["ess"]["forward"]["entropy"], entry.get("validation", {}).get("accuracy", start)]
            for entry in history
            if "ess" in entry and ("validation" in entry or not entry["step"])
        ],
    }


@torch.no_grad()
def _untrained_accuracy(result: Result) -> float:
    config, trained = open_run(result.path, {})
    inputs, targets = Data(trained.task, result.seed).examples("validation", 64)
    correct = build_model(config, trained.task).eval()(inputs).argmax(-1) == targets
    return float(correct.sum() / (targets >= 0).sum())


@torch.no_grad()
def _slow_decays(model: Model, inputs: Tensor) -> float | None:
    """Per channel, the entries of the state whose mean decay is above the threshold."""
    counts, x = [], model.encoder(inputs)
    for block in model.backbone.blocks:
        op, _ = block.mixer.realize(block.mixer_norm(x)).branches["main"]
        if not isinstance(op, ess.Recurrence):
            return None
        counts.append(float((op.factors()[2].exp().mean((0, 2)) > SLOW_DECAY).float().mean()) * op.state_size)
        x = block(x)
    return sum(counts) / len(counts)


def items(row: Row) -> int:
    return row.get("task.pairs") or row["task.tokens"]


def per_item(key: str) -> Callable[[Row], float]:
    return lambda row: row[key] * (1 if key == "params" else row["channels"]) / items(row)


PREDICTORS = {"ESS": "entropy", "TSS": "tss", "parameters": "params"}
FOR_RECURRENCES = {"slow decays": "slow_decays", "causal ESS": "causal"}


def compare(rows: Sequence[Row]) -> dict[str, Any]:
    """Each predictor's Spearman correlation with test accuracy, and the lead of ESS over it."""
    found: dict[str, Any] = {}
    keys = PREDICTORS | (FOR_RECURRENCES if all(row["mixer"] in RECURRENT for row in rows) else {})
    for name, key in keys.items():
        table = [[per_item("entropy")(row), per_item(key)(row), row["accuracy"]] for row in rows]
        found[name] = bootstrap(lambda _, x, y: spearman(x, y), table)
        if name != "ESS":
            found[f"ESS over {name}"] = claim(bootstrap(lead, table))
    return found


def findings(rows: Sequence[Row], copying: Sequence[Row]) -> dict[str, Any]:
    def of(*names: str) -> list[Row]:
        return [row for row in rows if row["mixer"] in names]

    def checkpoints(row: Row, filtered: bool) -> list[list[float]]:
        scale = row["channels"] / items(row)
        return [
            [entropy * scale, row["tss"] * scale, accuracy]
            for step, entropy, accuracy in row["curve"]
            if not filtered or (step and not _is_dropped(row["mixer"], accuracy))
        ]

    found = {
        "all runs": compare(rows),
        "the paper's filter": compare([row for row in rows if not _is_dropped(row["mixer"], row["accuracy"])]),
        "runs that converged": compare([row for row in rows if not row["improving"]]),
        "the paper's mixers": compare(of("la", "wla", "gla", "attention")),
        "recurrences": compare(of(*RECURRENT)),
        "long convolutions": compare(of("orchid", "hyena", "m2")),
        "selective copying": compare(copying),
    }
    for name, filtered in (("every checkpoint", False), ("every checkpoint, the paper's filters", True)):
        runs = [points for row in rows if (points := checkpoints(row, filtered))]
        found[name] = {"ESS over TSS": claim(bootstrap(lead, runs))}
    totals = [
        [row["entropy"] * row["channels"], row["tss"] * row["channels"], row["accuracy"], items(row)] for row in rows
    ]
    found["controlling for the pairs"] = {
        "ESS": bootstrap(lambda e, t, y, n: spearman(e, y, n), totals),
        "TSS": bootstrap(lambda e, t, y, n: spearman(t, y, n), totals),
        "ESS over TSS": claim(bootstrap(lambda e, t, y, n: spearman(e, y, n) - spearman(t, y, n), totals)),
    }
    per_channel = [[row["entropy"] / items(row), row["tss"] / items(row), row["accuracy"]] for row in rows]
    found["per channel"] = {"ESS over TSS": claim(bootstrap(lead, per_channel))}
    found["ESS rises with accuracy in a run"] = {
        name: claim(mean_of([r for row in group if (r := _within(row)) == r]))  # NaN where a curve is flat
        for name, group in grouped(rows, "mixer").items()
    }
    return found


def _is_dropped(mixer: str, accuracy: float) -> bool:
    return mixer == "attention" and accuracy > PAPER_DROPS_ATTENTION_ABOVE


def _within(row: Row) -> float:
    _, entropy, accuracy = torch.tensor(row["curve"]).T.numpy()
    return spearman(entropy, accuracy)


def draw(rows: Sequence[Row], copying: Sequence[Row]) -> Figure:
    figure, axes = panels(6, rows=2)
    scatters = [(rows, name, "MQAR") for name in PREDICTORS] + [(copying, name, "copying") for name in ("ESS", "TSS")]
    for panel, (shown, name, task) in zip(axes, scatters, strict=False):
        for n, (mixer, group) in enumerate(grouped(shown, "mixer").items()):
            points = [per_item(PREDICTORS[name])(row) for row in group], [row["accuracy"] for row in group]
            scatter(panel, group, *points, f"C{n}", s=18, label=mixer)
        panel.set(xscale="log", xlabel=f"{name} per item", ylabel=f"{task} accuracy")
    for n, group in enumerate(grouped(rows, "mixer").values()):
        for row in group:
            _, entropy, accuracy = zip(*row["curve"], strict=True)
            axes[-1].plot([value / entropy[0] for value in entropy], accuracy, color=f"C{n}", lw=0.6, alpha=0.6)
    axes[-1].set(xscale="log", xlabel="ESS over its initial value, during training", ylabel="MQAR accuracy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    figure.suptitle("A hollow point was still improving")
    return figure


def main() -> None:
    study = Study("prediction", __doc__)
    rows, copying = (study.train(jobs(study.scale), measure) for jobs in (mqar_jobs, copying_jobs))
    study.conclude(findings(rows, copying), draw(rows, copying))


if __name__ == "__main__":
    main()
