"""`zoo convert` on MiniLM and DistilGPT2: STS-B, Banking77, perplexity, and the speed on a long text."""

import argparse
import csv
import gzip
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr

import ess
import zoo
from benchmarks.rows import fill, row_of
from zoo.runs.folder import FIRST_STAGE
from zoo.runs.run import Run
from zoo.utils.profiling import median_ms
from zoo.utils.system import keep_freed_memory

MINILM, GPT2 = "hf:sentence-transformers/all-MiniLM-L6-v2", "hf:distilbert/distilgpt2"
SHORT = {"trainer.max_steps": 400, "trainer.eval_every": 400}  # for the comparison of mixers
ENCODERS: dict[str, dict[str, Any]] = {
    "orchid": {"mixer": "orchid"},
    "orchid-short": {"mixer": "orchid"} | SHORT,
    "no-conditioning-short": {"mixer": {"name": "orchid", "conditioning": "none"}} | SHORT,
    "m2-short": {"mixer": "m2"} | SHORT,
    "no-mixing-short": {"mixer": {"name": "attention", "window": 1, "short_conv": 0, "rotary": False}} | SHORT,
}
DECODERS: dict[str, dict[str, Any]] = {
    "hyena-half": {"mixer": "hyena", "keep": 3},
    "hyena": {"mixer": "hyena"},
    "gated_deltanet": {"mixer": "gated_deltanet"},
}
LONG, PIECE = 8000, 128  # tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with wikipedia, glue and banking77")
    parser.add_argument("--runs", type=Path, default=Path("runs/conversion"))
    parser.add_argument("--only", nargs="+", help="the names of some rows, such as 'sts-b orchid'")
    parser.add_argument("--out", type=Path, default=Path("conversion.json"), help="it continues from this file")
    arguments = parser.parse_args()
    keep_freed_memory()
    data, runs = arguments.data, arguments.runs
    jobs = {f"sts-b {name}": partial(on_sts, name, data, runs) for name in ("teacher", *ENCODERS)}
    jobs |= {f"banking77 {name}": partial(on_banking, name, data, runs) for name in ("teacher", *ENCODERS)}
    jobs |= {f"distilgpt2 {name}": partial(on_wikipedia, name, data, runs) for name in DECODERS}
    jobs |= {"long text": partial(on_a_long_text, data, runs), "ess and damage": partial(ess_and_damage, runs)}
    fill(arguments.out, {name: jobs[name] for name in arguments.only or jobs})


def converted(teacher: str, settings: dict[str, Any], data: Path, out: Path) -> dict[str, Any]:
    started = time.monotonic()
    zoo.convert(teacher, text=data / "wikipedia/train.txt.gz", out=out, **settings)
    outcome = json.loads((out / "conversion.json").read_text())
    return {"seconds": round(time.monotonic() - started), "threads": torch.get_num_threads()} | outcome


def on_sts(name: str, data: Path, runs: Path) -> dict[str, Any]:
    """Convert, and correlate the cosine between two sentences' vectors with their similarity in the dev set."""
    row = {} if name == "teacher" else converted(MINILM, ENCODERS[name], data, runs / name)
    pairs = pd.read_csv(data / "glue/STS-B/dev.tsv", sep="\t", quoting=csv.QUOTE_NONE, usecols=[7, 8, 9])
    model = zoo.load(MINILM if name == "teacher" else runs / name)
    first, second = (torch.from_numpy(zoo.embed(model, list(pairs[side]))) for side in ("sentence1", "sentence2"))
    return row | {"pairs": len(pairs), "spearman": spearmanr(torch.cosine_similarity(first, second), pairs.score)[0]}


def on_banking(name: str, data: Path, runs: Path) -> dict[str, Any]:
    started, task = time.monotonic(), {"name": "classify", "path": data / "banking77"}
    result = zoo.train(init=MINILM if name == "teacher" else runs / name, task=task, out=runs / f"banking77-{name}")
    return row_of(result) | {"seconds": round(time.monotonic() - started), "threads": torch.get_num_threads()}


def on_wikipedia(name: str, data: Path, runs: Path) -> dict[str, Any]:
    """Convert, and test whether the exported model generates the same text with and without its cache."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    row, exported = converted(GPT2, DECODERS[name], data, runs / name), runs / f"{name}-exported"
    if not exported.exists():
        zoo.export(runs / name, out=exported)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer("The history of the city", return_tensors="pt")
    cached, plain = (model.generate(**prompt, max_new_tokens=40, use_cache=use)[0] for use in (True, False))
    return row | {"is_same_without_cache": torch.equal(cached, plain)}


@torch.no_grad()
def on_a_long_text(data: Path, runs: Path) -> dict[str, Any]:
    """Embed a long text in one piece, beside the teacher with its positions repeated."""
    from zoo.hf.positions import repeat_positions

    student, teacher = zoo.load(runs / "orchid"), zoo.load(MINILM)
    with gzip.open(data / "wikipedia/validation.txt.gz", "rt", encoding="utf-8") as file:
        text = file.read(8 * LONG)
    repeat_positions(teacher.backbone.model, PIECE)
    teacher.backbone.limit, task = None, {"max_length": LONG}
    work = {
        name: partial(zoo.embed, model, [text], task=task)
        for name, model in (("orchid", student), ("attention", teacher))
    }
    inner = teacher.preprocess([text])[0, 1 : LONG - 1]
    pieces = [teacher.task.inputs.coder.decode(piece.tolist()) for piece in inner.split(PIECE)]
    wanted = zoo.embed(teacher, pieces).mean(0)
    cosines = {
        name: float((v := embed()[0]) @ wanted / np.linalg.norm(v) / np.linalg.norm(wanted))
        for name, embed in work.items()
    }
    times = median_ms(work, rounds=5, warm_up=0)
    return {
        "tokens": len(inner) + 2,
        "ms": times,
        "cosine_to_the_mean_of_pieces": cosines,
        "threads": torch.get_num_threads(),
    }


def ess_and_damage(runs: Path) -> dict[str, Any]:
    """Set each layer's ESS in the teacher beside what replacing that layer alone adds to the loss."""
    run = Run.open(runs / "hyena-half")
    report = ess.audit(zoo.load(GPT2).backbone.model, {"input_ids": run.examples(8).inputs}, seconds=10)
    sizes = [one.average("entropy") for one in report.measurements]
    damage = json.loads((run.folder.path / FIRST_STAGE / "damage.json").read_text())
    return {"ess": sizes, "damage": damage, "spearman": spearmanr(sizes, damage)[0]}


if __name__ == "__main__":
    main()
