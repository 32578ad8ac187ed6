"""Does ESS dip at a separator more than at an ordinary word, and do models with deeper dips recall bigrams better?

An input is the end of one sentence, a full stop, and the start of an unrelated one. Its control has "and" for the
full stop. Modulation is how much lower total tolerance-ESS is after the separator than after the control, as a share.
"""

import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer

import ess
import zoo
from benchmarks.studies.harness import Row, Study, grid, grouped, panels, scatter
from benchmarks.studies.inference import bootstrap, claim, mean_of, spearman
from zoo.tasks.files.corpus import read_corpus
from zoo.training.run_folder import Result

SEPARATOR, CONTROL = ".", " and"
TOLERANCES = (1e-3, 1e-2, 1e-1)
MIXERS = ("attention", "gla", "wla", "la", "mamba", "hyena")  # the paper expects the first four in this order
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"vocab": 300, "side": 4, "inputs": 2, "dim": 8, "steps": 2, "seeds": (0,), "model": None},
    "cpu": {"vocab": 1024, "side": 32, "inputs": 32, "dim": 64, "steps": 1500, "seeds": (0, 1, 2)},
    "paper": {"vocab": 32_768, "side": 256, "inputs": 64, "dim": 512, "steps": 100_000, "seeds": (0, 1, 2)},
}
PRETRAINED = "distilbert/distilgpt2"


def modulation(model: torch.nn.Module, encode: Callable[[str], list[int]], text: str, size: dict[str, Any]) -> Row:
    side, rng = size["side"], random.Random(0)
    reach = 16 * side  # characters, far more than `side` tokens need
    stops = [found.start() for found in re.finditer(r"\w\.\s", text) if reach < found.start() < len(text) - reach]
    ends, starts = (rng.sample(stops, size["inputs"]) for _ in range(2))
    before = [encode(text[stop - reach : stop + 1])[-side:] for stop in ends]
    after = [encode(text[stop + 2 : stop + reach])[:side] for stop in starts]
    cuts, curves = range(side - side // 4, side + side // 4 + 2), {}
    for joint in (SEPARATOR, CONTROL):
        (token,) = encode(joint)
        inputs = torch.tensor([[*first, token, *second] for first, second in zip(before, after, strict=True)])
        report = ess.audit(model, inputs, cuts=cuts, channels="all", tol=TOLERANCES, seconds=1e9)
        layers = [one.tolerance.sum(2) * one.width for one in report.measurements]  # (tolerances, inputs, cuts)
        curves[joint] = torch.stack(layers).mean(0)
    earlier, joined = cuts.index(side), cuts.index(side + 1)

    def drop(lower: torch.Tensor, higher: torch.Tensor) -> dict[str, Any]:
        shares = (higher - lower) / higher.mean(1, keepdim=True)
        return {f"{tol:g}": claim(mean_of(share.tolist())) for tol, share in zip(TOLERANCES, shares, strict=True)}

    return {
        "modulation": drop(curves[SEPARATOR][..., joined], curves[CONTROL][..., joined]),
        "dip": {joint: drop(curve[..., joined], curve[..., earlier]) for joint, curve in curves.items()},
        "offsets": [cut - side - 1 for cut in cuts],
        "curves": {joint: curve[1].mean(0).tolist() for joint, curve in curves.items()},
    }


def measure_run(text: str, size: dict[str, Any], result: Result) -> Row:
    model = zoo.load(result.path)
    found = modulation(model, lambda part: model.task.tokenizer.encode(part).tolist(), text, size)
    return found | {key: result.test.get(key) for key in ("perplexity", "recall_perplexity", "recall_tokens")}


def measure_pretrained(name: str, text: str, size: dict[str, Any]) -> Row:
    from transformers import AutoModel, AutoTokenizer

    encode = partial(AutoTokenizer.from_pretrained(name).encode, add_special_tokens=False)
    return {"mixer": name} | modulation(AutoModel.from_pretrained(name), encode, text, size)


def strength(row: Row, tol: float = TOLERANCES[1]) -> float:
    value = row["modulation"][f"{tol:g}"]["value"]
    return np.nan if value is None else value  # no singular value was above this tolerance


def findings(rows: Sequence[Row], pretrained: Sequence[Row]) -> dict[str, Any]:
    found: dict[str, Any] = {row["mixer"]: {key: row[key] for key in ("modulation", "dip")} for row in pretrained}
    for mixer, group in grouped(rows, "mixer").items():
        found[mixer] = {f"{tol:g}": claim(mean_of([strength(row, tol) for row in group])) for tol in TOLERANCES}
        found[mixer] |= {
            key: mean_of([row[key] or np.nan for row in group]) for key in ("perplexity", "recall_perplexity")
        }
    for tol in TOLERANCES:
        order = [[-MIXERS.index(row["mixer"]), strength(row, tol)] for row in rows if row["mixer"] in MIXERS[:4]]
        table = [[strength(row, tol), -(row["recall_perplexity"] or np.inf)] for row in rows]
        found[f"the paper's order, at {tol:g}"] = claim(bootstrap(spearman, order))
        found[f"modulation goes with better recall, at {tol:g}"] = claim(bootstrap(spearman, table))
    return found


def draw(rows: Sequence[Row], pretrained: Sequence[Row]) -> Figure:
    figure, (left, right) = panels(2)
    for n, (mixer, group) in enumerate(grouped([*rows, *pretrained], "mixer").items()):
        separated, control = (np.mean([row["curves"][joint] for row in group], 0) for joint in (SEPARATOR, CONTROL))
        left.plot(group[0]["offsets"], separated / np.maximum(control, 1e-9), color=f"C{n}", label=mixer)
        scored = [row for row in group if row.get("recall_perplexity")]
        scatter(right, scored, list(map(strength, scored)), [row["recall_perplexity"] for row in scored], f"C{n}")
    left.set(xlabel="tokens after the separator", ylabel=f"total ESS at {TOLERANCES[1]:g}, over the control's")
    right.set(xlabel="modulation; hollow: still improving", ylabel="bigram recall perplexity")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def main() -> None:
    study = Study("modulation", __doc__, text="a text file, or a folder of them")
    size, texts = SCALES[study.scale], read_corpus(Path(study.arguments.text))
    if not (file := study.runs / f"tokenizer-{size['vocab']}.json").exists():
        tokenizer = ByteLevelBPETokenizer()  # bytes have hardly a rare bigram, and a model's vocabulary is too large
        tokenizer.train_from_iterator([texts["train"]], size["vocab"], show_progress=False)
        tokenizer.save(str(file))
    task = {"task.path": study.arguments.text, "task.tokenizer": str(file), "task.length": 4 * size["side"]}
    task |= {"model.dim": size["dim"], "trainer.batch_size": 16}
    jobs = grid(list(MIXERS), {"lm": task}, size["steps"], size["seeds"], lr=6e-3)
    rows = study.train(jobs, partial(measure_run, texts["validation"], size))
    names = filter(None, [size.get("model", PRETRAINED)])
    pretrained = study.collect({name: partial(measure_pretrained, name, texts["validation"], size) for name in names})
    study.conclude(findings(rows, pretrained), draw(rows, pretrained))


if __name__ == "__main__":
    main()
