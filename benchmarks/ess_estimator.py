"""The matrix-free estimate of entropy-ESS beside the exact value, at length 4096."""

import argparse
import json
from pathlib import Path

import torch

import ess
import zoo
from benchmarks.common import machine
from zoo.tasks.synthetic.recall import Recall

LENGTH = 4096
CUTS = [LENGTH // 4, LENGTH // 2]


def filters() -> dict[str, torch.Tensor]:
    """Two channels of each kind."""
    t, noise = torch.arange(LENGTH, dtype=torch.float64), torch.randn(2, LENGTH, dtype=torch.float64)
    return {
        "white": noise,
        "smooth, a chirp": torch.sin((t / torch.tensor([[300], [600]])) ** 2) * torch.exp(-t / 2000),
        "smooth, a random walk": noise.cumsum(1),
        "decaying over 10 and 30 taps": noise * torch.exp(-t / torch.tensor([[10], [30]])),
        "decaying over 100 and 300 taps": noise * torch.exp(-t / torch.tensor([[100], [300]])),
    }


def compare(
    name: str, model: torch.nn.Module | ess.Convolution, inputs: torch.Tensor | None = None
) -> dict[str, object]:
    exact, estimated = (
        ess.audit(model, inputs, cuts=CUTS, channels=2, method=method).records() for method in ("exact", "estimated")
    )
    pairs = list(zip(exact, estimated, strict=True))
    errors = [abs(guess["entropy"] / truth["entropy"] - 1) for truth, guess in pairs]
    row = {
        "operator": name,
        "blocks": len(pairs),
        "exact_ess": [round(pick(truth["entropy"] for truth in exact), 1) for pick in (min, max)],
        "mean_error": round(sum(errors) / len(errors), 4),
        "worst_error": round(max(errors), 4),
        "within_stated_error": sum(abs(g["entropy"] - t["entropy"]) <= g["entropy_error"] + 1e-6 for t, g in pairs),
    }
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="runs of the default recall task, at any length")
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows = [compare(name, ess.Convolution(kernel)) for name, kernel in filters().items()]
    inputs = Recall(length=LENGTH - 2).sample(1, torch.Generator().manual_seed(0))[0]
    for model in map(zoo.load, arguments.runs):
        mixer = model.backbone.blocks[0].mixer
        rows.append(compare(f"{type(mixer).__name__}, trained at length {mixer.seq_len}", model, inputs))
    if arguments.out:
        arguments.out.write_text(
            json.dumps({"format": 1, **machine(), "length": LENGTH, "rows": rows}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
