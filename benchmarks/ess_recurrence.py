"""Exact ESS of a recurrence at every cut, beside one float64 SVD per cut. The baseline takes minutes."""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import torch

import ess
import zoo
from benchmarks.common import machine
from ess.spectra.exact import entropy_count
from zoo.utils.profiling import check_close, median_ms

HEADS, STATE, LENGTH = 4, 16, 1024
TURNS = 8


def recurrence(length: int, is_delta_rule: bool) -> ess.StateSpace:
    if is_delta_rule:
        mixer = zoo.create_mixer("gated_deltanet", dim=HEADS * STATE, heads=HEADS)
        return mixer.realize(torch.randn(1, length, mixer.dim)).branches["main"][0].precise()
    query, key, gate = torch.randn(3, 1, HEADS, length, STATE, dtype=torch.float64)
    return ess.Recurrence(query, key, torch.nn.functional.logsigmoid(gate) / 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--delta-rule", action="store_true", help="take Gated DeltaNet's, with matrix transitions")
    arguments = parser.parse_args()
    out = arguments.out
    torch.manual_seed(0)
    short, long = (recurrence(length, arguments.delta_rule) for length in (LENGTH, 10 * LENGTH))
    matrix, fast = short.dense(), ess.entropy_ess(short)
    contenders = {"short": partial(ess.entropy_ess, short), "long": partial(ess.entropy_ess, long)}

    # One pass of the baseline is long enough to be steady, so it is dealt out between the others' rounds.
    baseline_ms, rounds = 0.0, []
    for turn in range(TURNS):
        cuts = range(1 + turn, LENGTH, TURNS)
        start = time.perf_counter()
        plain = [entropy_count(torch.linalg.svdvals(matrix[..., cut:, :cut])) for cut in cuts]
        baseline_ms += 1000 * (time.perf_counter() - start)
        check_close("entropy_ess", fast[..., turn::TURNS], torch.stack(plain, -1), 1e-6)
        rounds.append(median_ms(contenders, rounds=1, warm_up=0))
    short_ms, long_ms = (float(torch.tensor([taken[name] for taken in rounds]).quantile(0.5)) for name in contenders)
    figures = {
        "svd_per_cut_ms": round(baseline_ms),
        "ms": round(short_ms, 1),
        "ms_at_ten_times_the_length": round(long_ms, 1),
        "speedup": round(baseline_ms / short_ms, 1),
        "growth": round(long_ms / short_ms, 2),
    }
    print(figures)
    if out:
        sizes = {"heads": HEADS, "state_size": STATE, "length": LENGTH}
        out.write_text(json.dumps({"format": 1, "dtype": "float64", **machine(), **sizes, **figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
