"""Print the differences between mixers that docs/claims.md quotes, with their intervals, from the committed boards."""

from itertools import pairwise

import numpy as np
from scipy.stats import spearmanr
from sklearn.isotonic import IsotonicRegression

import zoo
from benchmarks.leaderboard_docs import RESULTS
from zoo.leaderboard.board import read_board
from zoo.leaderboard.ranking import margin_between

SIGMAS = ("softshrink", "tanh", "softsign", "sigmoid")
STATIC = "orchid, no conditioning"
RIVALS = ("hyena", "m2", "gla", "gated_deltanet", "mamba")
PATCHES = [f"patches, patch={size}" for size in (8, 4, 2)]
# A board, and two of its cells as (mixer, task). The claim says that the first scores higher.
CONTRASTS = [
    *(("cpu", ("orchid", "recall-40"), (rival, "recall-40")) for rival in RIVALS),  # at 30, all reach the target
    *(("long", ("orchid", "speech"), (rival, "speech")) for rival in ("mamba", "hyena", "m2")),
    *(("ablations", ("type I", "recall"), (f"type I, in {domain}", "recall")) for domain in ("time", "frequency")),
    ("ablations", ("type II", "recall"), ("type I", "recall")),
    *(("ablations", ("type II", "recall"), (f"type II, {sigma}", "recall")) for sigma in SIGMAS),
    *(("ablations", (f"type II, {sigma}", "recall"), ("type II, sigmoid", "recall")) for sigma in SIGMAS[:-1]),
    ("orchid_claims", ("orchid", "recall, length=512"), ("orchid", "recall, length=128")),
    *(("orchid_claims", ("orchid", task), (rival, task)) for task in ("mlm", "images") for rival in ("m2", STATIC)),
    ("orchid_claims", (STATIC, "images"), ("m2", "images")),
    *(("orchid_claims", ("orchid", smaller), ("orchid", larger)) for larger, smaller in pairwise(PATCHES)),
    *(("orchid_claims", ("orchid, type II", task), ("orchid", task)) for task in PATCHES),
    ("orchid2d", ("orchid2d", "cifar10"), ("orchid", "cifar10")),
]


def distance_from_one_curve(x: str) -> str:
    """Fit one rising curve to all runs of the suite `tradeoff`, and say how far they lie from it."""
    runs = zoo.results(RESULTS / "tradeoff")
    errors = IsotonicRegression().fit_transform(runs[x], runs.accuracy) - runs.accuracy
    return f"{100 * np.sqrt(np.mean(errors**2)):.1f} points (RMS), Spearman {spearmanr(runs[x], runs.accuracy)[0]:.2f}"


def main() -> None:
    for x in ("state_bytes", "total_ess"):
        print(f"tradeoff: accuracy against {x}: {distance_from_one_curve(x)}")
    boards = {board for board, *_ in CONTRASTS}
    cells = {(board, cell.mixer, cell.task): cell for board in boards for cell in read_board(RESULTS / board).cells}
    for board, *names in CONTRASTS:
        one, other = (cells[board, *name] for name in names)
        lead, margin = 100 * (one.mean - other.mean), 100 * margin_between(one, other)
        interval = f"{lead:+.1f} [{lead - margin:+.1f}, {lead + margin:+.1f}]"
        print(f"{board}: {one.mixer} on {one.task} over {other.mixer} on {other.task}: {interval}")


if __name__ == "__main__":
    main()
