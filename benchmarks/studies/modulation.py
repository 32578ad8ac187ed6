"""Does ESS dip at a separator more than at an ordinary word, and do models with deeper dips recall bigrams better?

An input is the end of one sentence, a full stop, and the start of an unrelated one. Its control has "and" for the
full stop. Modulation is how much lower total tolerance-ESS is after the separator than after the control, as a share.
"""

import hashlib
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer

import ess
import zoo
from benchmarks.studies.harness import Row, Study, grid, grouped, panels, scatter
from benchmarks.studies.inference import Estimate, all_of, bootstrap, claim, mean_of, spearman
from zoo.data.sources.corpus import Corpus
from zoo.runs.folder import Result

SEPARATOR, CONTROL = ".", " and"
TOLERANCES = {False: (1e-3, 1e-2, 1e-1), True: (1e-2, 1e-1)}  # relative too, since a norm hides an operator's scale
DRAWN = "0.1 relative"
PAPERS_ORDER = ("attention", "gla", "wla", "la")
MIXERS = (*PAPERS_ORDER, "mamba", "hyena")
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"vocab": 300, "side": 4, "inputs": 2, "dim": 8, "steps": 2, "seeds": (0,)},
    "cpu": {"vocab": 1024, "side": 32, "inputs": 32, "dim": 64, "steps": 1500, "seeds": (0, 1, 2)},
    "paper": {"vocab": 32_768, "side": 256, "inputs": 64, "dim": 512, "steps": 100_000, "seeds": (0, 1, 2)},
}


def modulation(model: torch.nn.Module, encode: Callable[[str], list[int]], text: str, size: dict[str, Any]) -> Row:
    side, rng = size["side"], random.Random(0)
    reach = 16 * side  # characters, far more than `side` tokens need
    stops = [found.start() for found in re.finditer(r"\w\.\s", text) if reach < found.start() < len(text) - reach]
    ends, starts = (rng.sample(stops, size["inputs"]) for _ in range(2))
    before = [encode(text[stop - reach : stop + 1])[-side:] for stop in ends]
    after = [encode(text[stop + 2 : stop + reach])[:side] for stop in starts]
    cuts = range(side - side // 4, side + side // 4 + 2)

    def joined_by(joint: str) -> dict[str, torch.Tensor]:
        (token,) = encode(joint)
        return total_ess(model, torch.tensor([[*a, token, *b] for a, b in zip(before, after, strict=True)]), cuts)

    separated, control, joint = joined_by(SEPARATOR), joined_by(CONTROL), cuts.index(side + 1)
    return {
        "modulation": {tol: _drop(curve[:, joint], control[tol][:, joint]) for tol, curve in separated.items()},
        "dip": {tol: _drop(curve[:, joint], curve[:, [0, -1]].mean(1)) for tol, curve in separated.items()},
        "offsets": [cut - side - 1 for cut in cuts],
        "over_control": {
            tol: (curve.mean(0) / control[tol].mean(0)).round(decimals=3).tolist() for tol, curve in separated.items()
        },
    }


def total_ess(model: torch.nn.Module, inputs: torch.Tensor, cuts: range) -> dict[str, torch.Tensor]:
    """(inputs, cuts) for each tolerance."""
    found = {}
    for relative, tols in TOLERANCES.items():
        report = ess.audit(model, inputs, cuts=cuts, channels="all", tol=tols, relative=relative, seconds=1e9)
        totals = torch.stack([one.tolerance.sum(2) * one.width for one in report.measurements]).mean(0)
        found |= {f"{tol:g}" + " relative" * relative: total for tol, total in zip(tols, totals, strict=True)}
    return found


def _drop(lower: torch.Tensor, higher: torch.Tensor) -> Estimate:
    """As a share. A count that is pinned, at zero or at its ceiling, cannot show one."""
    is_pinned = len(torch.cat([lower, higher]).unique()) == 1
    return claim(mean_of([] if is_pinned else ((higher - lower) / higher.mean()).tolist()))


def measure_run(text: str, size: dict[str, Any], result: Result) -> Row:
    """Recall tokens are few, and nothing was chosen on validation, so both held-out splits count."""
    model = zoo.load(result.path)
    splits = [split for split in (result.validation, result.test) if split["recall_tokens"]]
    tokens = sum(split["recall_tokens"] for split in splits)
    loss = sum(split["recall_tokens"] * np.log(split["recall_perplexity"]) for split in splits) / (tokens or np.nan)
    found = modulation(model, lambda part: model.task.tokenizer.encode(part).tolist(), text, size)
    return found | {"perplexity": result.test["perplexity"], "recall_perplexity": np.exp(loss), "recall_tokens": tokens}


def measure_pretrained(name: str, text: str, size: dict[str, Any]) -> Row:
    from transformers import AutoModel, AutoTokenizer

    encode = partial(AutoTokenizer.from_pretrained(name).encode, add_special_tokens=False)
    return {"mixer": name} | modulation(AutoModel.from_pretrained(name, dtype=torch.float32), encode, text, size)


def strength(row: Row, tol: str = DRAWN) -> float:
    value = row["modulation"][tol]["value"]
    return np.nan if value is None else value


def findings(rows: Sequence[Row], pretrained: Sequence[Row]) -> dict[str, Any]:
    found: dict[str, Any] = {row["mixer"]: {key: row[key] for key in ("modulation", "dip")} for row in pretrained}
    mixers, tols = grouped(rows, "mixer"), list(rows[0]["modulation"])
    for mixer, group in mixers.items():
        found[mixer] = {tol: claim(mean_of([strength(row, tol) for row in group])) for tol in tols}
        for key in ("perplexity", "recall_perplexity"):
            found[mixer][key] = mean_of([row[key] or np.nan for row in group])
    for tol in tols:
        by_seed = [{row["mixer"]: strength(row, tol) for row in runs} for runs in grouped(rows, "seed").values()]
        steps = {
            f"{high} over {low}": claim(mean_of([run[high] - run[low] for run in by_seed if {high, low} <= set(run)]))
            for high, low in pairwise(PAPERS_ORDER)
        }
        found[f"the paper's order, at {tol}"] = {"answer": all_of(*steps.values()), **steps}
        units = [  # a mixer's seeds are drawn together
            [[strength(row, tol), -(row["recall_perplexity"] or np.inf), row["perplexity"]] for row in group]
            for group in mixers.values()
            if not np.isnan([strength(row, tol) for row in group]).any()
        ]
        found[f"modulation goes with better recall, at {tol}"] = {
            "plain": claim(bootstrap(lambda x, y, _: spearman(x, y), units)),
            "controlling for perplexity": claim(bootstrap(spearman, units)),
        }
    return found


def draw(rows: Sequence[Row], pretrained: Sequence[Row]) -> Figure:
    figure, (left, right) = panels(2)
    for n, (mixer, group) in enumerate(grouped([*rows, *pretrained], "mixer").items()):
        curve = np.array([row["over_control"][DRAWN] for row in group], dtype=float).mean(0)
        left.plot(group[0]["offsets"], curve, color=f"C{n}", label=mixer.rpartition("/")[2])
        scored = [row for row in group if row.get("recall_perplexity")]
        percents = [100 * strength(row) for row in scored]
        scatter(right, scored, percents, [row["recall_perplexity"] for row in scored], f"C{n}")
    left.set(xlabel="tokens after the separator", ylabel=f"ESS at {DRAWN},\nover the control's")
    left.locator_params(axis="x", integer=True)
    right.set(xlabel="modulation %; hollow: not converged", ylabel="bigram recall perplexity")
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def main() -> None:
    study = Study(
        "modulation",
        __doc__,
        SCALES,
        text={"required": True, "help": "a text file, or a folder of them"},
        pretrained={
            "action": "append",
            "default": [],
            "help": "a model for transformers, such as distilbert/distilgpt2",
        },
    )
    size, corpus = study.size, Corpus(Path(study.arguments.text))
    texts = {split: "".join(corpus.chunks(split)) for split in ("train", "validation", "test")}
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:8]
    if not (file := study.runs / f"tokenizer-{size['vocab']}-{digest}.json").exists():
        tokenizer = ByteLevelBPETokenizer()  # bytes have hardly a rare bigram, and a model's vocabulary is too large
        tokenizer.train_from_iterator([texts["train"]], size["vocab"], show_progress=False)
        tokenizer.save(str(file))
    measure = partial(measure_pretrained, text=texts["validation"], size=size)
    pretrained = study.collect({f"{name}-{digest}": partial(measure, name) for name in study.arguments.pretrained})
    task = {"task.path": study.arguments.text, "task.tokenizer": str(file), "task.length": 4 * size["side"]}
    task |= {"model.dim": size["dim"], "trainer.batch_size": 16}
    jobs = grid(list(MIXERS), {"lm": task}, size["steps"], size["seeds"], lr=6e-3)
    rows = study.train(jobs, partial(measure_run, texts["validation"], size))
    study.conclude(findings(rows, pretrained), draw(rows, pretrained))


if __name__ == "__main__":
    main()
