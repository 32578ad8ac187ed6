"""`zoo.predict` on five records in memory with a loaded model, beside that model's bare forward pass on them."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch

import zoo
from benchmarks.common import machine
from benchmarks.speed import write
from zoo.utils.profiling import check_close, median_ms

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
LENGTHS = (80, 90, 100, 110, 120)


def sequences(lengths: tuple[int, ...]) -> list[str]:
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list("ACGT"), length)) for length in lengths]


def compare(mixer: str, folder: Path) -> dict[str, Any]:
    """Time the default model of `classify`. Its weights do not matter, so it trains for one step."""
    task, trainer = {"name": "classify", "path": folder / "dna.csv"}, {"max_steps": 1, "device": "cpu"}
    model = zoo.load(zoo.train(mixer=mixer, task=task, trainer=trainer, out=folder / mixer).path)
    records = sequences(LENGTHS)
    frame = pandas.DataFrame({"id": range(len(records)), "sequence": records})
    inputs, mask = model.preprocess(records, with_mask=True)
    contenders = {
        "forward": lambda: model(inputs, mask),
        "list": lambda: zoo.predict(model, records),
        "DataFrame": lambda: zoo.predict(model, frame),
    }
    with torch.no_grad():
        predicted = torch.tensor(zoo.predict(model, records)[model.labels].to_numpy())
        check_close(mixer, predicted, model(inputs, mask).softmax(-1), 1e-5)
        ms = median_ms(contenders, rounds=201)
    ratios = {name: round(ms[name] / ms["forward"], 2) for name in ("list", "DataFrame")}
    return {"mixer": mixer, "ms": {name: round(value, 2) for name, value in ms.items()}, "over_forward": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as scratch:
        table = pandas.DataFrame({"sequence": sequences(LENGTHS * 20), "label": ["a", "b"] * 50})
        table.to_csv(Path(scratch, "dna.csv"), index=False)
        rows = [compare(mixer, Path(scratch)) for mixer in MIXERS]
    for row in rows:
        print(f"{row['mixer']:10} forward {row['ms']['forward']:5.2f} ms, times that: {row['over_forward']}")
    if out:
        write(out, {"format": 1, "lengths": LENGTHS, **machine("numba", "pandas"), "rows": rows})


if __name__ == "__main__":
    main()
