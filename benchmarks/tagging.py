"""`task=tag` with its defaults on proteins, a genome and named entities, and the time to tag a whole genome."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

import zoo
from benchmarks.rows import fill, row_of
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.runs.run import Run

ECOLI = "ecoli/GCF_000005845.2_ASM584v2_genomic"
MIXERS = ["orchid", "hyena", "mamba", "attention"]
RESIDUES = 17  # in the linear baseline's window
HEXAMER, SCALES, EVERY = 6, (15, 45, 135, 405), 23  # the linear baseline on DNA fits on every so many bases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with secondary_structure, ecoli and wnut17")
    parser.add_argument("--runs", type=Path, default=Path("runs/tagging"))
    parser.add_argument("--converted", default="runs/conversion/orchid", help="as benchmarks.conversion leaves it")
    parser.add_argument("--only", nargs="+", help="the names of some rows, such as 'ecoli orchid'")
    parser.add_argument("--out", type=Path, default=Path("tagging.json"), help="it continues from this file")
    arguments = parser.parse_args()
    data, runs = arguments.data, arguments.runs
    tasks = {
        "secondary_structure": {"name": "tag", "path": data / "secondary_structure", "scored": "mask"},
        "ecoli": {
            "name": "tag",
            "path": data / f"{ECOLI}.fna.gz",
            "annotation": data / f"{ECOLI}.gff.gz",
            "features": "CDS",
        },
    }
    jobs = {
        f"{name} {mixer}": partial(trained, runs / f"{name}-{mixer}", mixer=mixer, task=task)
        for name, task in tasks.items()
        for mixer in MIXERS
    }
    jobs["secondary_structure linear"] = partial(linear_window, tasks["secondary_structure"])
    jobs["ecoli linear"] = partial(linear_hexamers, tasks["ecoli"])
    for name, init in (("converted", arguments.converted), ("teacher", "hf:sentence-transformers/all-MiniLM-L6-v2")):
        jobs[f"wnut17 {name}"] = partial(
            trained, runs / f"wnut17-{name}", init=init, task={"name": "tag", "path": data / "wnut17"}
        )
    for copies in (1, 10):
        jobs[f"genome x{copies}"] = partial(whole_genome, runs, tasks["ecoli"]["path"], copies)
    fill(arguments.out, {name: jobs[name] for name in arguments.only or jobs})


def trained(out: Path, **settings: Any) -> dict[str, Any]:
    started = time.monotonic()
    result = zoo.train(out=out, **settings)
    seconds = max(time.monotonic() - started, result.seconds)
    return row_of(result) | {"seconds": round(seconds), "threads": torch.get_num_threads()}


def records_of(task: dict[str, Any]) -> list[list[tuple[np.ndarray, np.ndarray]]]:
    """Return the letters and the tags of each record, in the three splits that the mixers get."""
    own = Run.create({"task": task}).task
    (cells, codes), splits = own.records.targets, own.data_history().splits
    return [
        [(own.records.array(row), own.tags.by_token(cells[codes[row]])) for row in np.flatnonzero(splits == n)]
        for n in range(3)
    ]


def logistic(features: list[Any], tags: list[np.ndarray]) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=200).fit(features[0], tags[0])
    return {name: {"accuracy": model.score(features[n], tags[n])} for n, name in ((1, "validation"), (2, "test"))}


def linear_window(task: dict[str, Any]) -> dict[str, Any]:
    """Fit logistic regression on the letters around each residue, one-hot."""
    features, tags = [], []
    for split in records_of(task):
        windows = (
            np.lib.stride_tricks.sliding_window_view(np.pad(x, RESIDUES // 2), RESIDUES)[y >= 0] for x, y in split
        )
        columns = np.concatenate(list(windows)) % 32 + 32 * np.arange(RESIDUES)  # A to Z are 1 to 26
        rows = RESIDUES * np.arange(len(columns) + 1)
        features.append(
            scipy.sparse.csr_array(
                (np.ones(columns.size, np.float32), columns.ravel(), rows), (len(columns), 32 * RESIDUES)
            )
        )
        tags.append(np.concatenate([y[y >= 0] for _, y in split]))
    return logistic(features, tags)


def linear_hexamers(task: dict[str, Any]) -> dict[str, Any]:
    """Fit logistic regression on each tag's log-frequency of the hexamers around a base, averaged at four scales."""
    from scipy.ndimage import uniform_filter1d

    def hexamers(letters: np.ndarray) -> np.ndarray:
        return np.convolve(letters >> 1 & 3, 4 ** np.arange(HEXAMER), "same")  # those two bits tell A, C, G and T apart

    splits, counts = records_of(task), np.ones((4**HEXAMER, 3))
    for letters, tags in splits[0]:
        np.add.at(counts, (hexamers(letters), tags), 1)
    table = np.log(counts / counts.sum(0))
    table -= table.mean(1, keepdims=True)
    features, tags = [], []
    for split, step in zip(splits, (EVERY, 1, 1), strict=True):
        smooth = (
            np.hstack([uniform_filter1d(table[hexamers(x)], size, 0)[::step] for size in SCALES]) for x, _ in split
        )
        features.append(10 * np.concatenate(list(smooth)))
        tags.append(np.concatenate([y[::step] for _, y in split]))
    return logistic(features, tags)


def whole_genome(runs: Path, genome: Path, copies: int) -> dict[str, Any]:
    """Time `zoo predict` as a whole, on one chromosome of so many copies that is not in the cache yet."""
    reference, fasta, bed = Reference(genome), runs / f"x{copies}.fa", runs / f"x{copies}.bed"
    ((name, size),) = reference.sizes.items()
    fasta.write_text(f">{name} {time.time()}\n" + f"{reference.fetch(name, 0, size)}\n" * copies)
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "zoo", "predict", runs / "ecoli-orchid", fasta, f"out={bed}"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    measured = {"seconds": time.monotonic() - started, "peak_gb": usage.ru_maxrss / 2**20}
    return measured | {
        "bases": copies * size,
        "intervals": bed.read_text().count("\n"),
        "threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    main()
