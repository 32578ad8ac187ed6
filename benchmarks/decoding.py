"""The time of a decoded token through one layer, beside the two projections of a Mamba layer. Run it on one core."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import zoo
from benchmarks.common import check_close, machine, set_allocator
from benchmarks.speed import write
from zoo.utils.profiling import median_ms

WIDTH, TOKENS = 256, 256
CASES = [(1, 64), (1, 32_768), (32, 64)]  # the batch, and the length of the prompt


def projections(batch: int) -> Callable[[], None]:
    mamba, x, inner = (
        zoo.create_mixer("mamba", dim=WIDTH),
        torch.randn(batch, 1, WIDTH),
        torch.randn(batch, 1, 2 * WIDTH),
    )

    def project() -> None:
        for _ in range(TOKENS):
            mamba.in_proj(x), mamba.out_proj(inner)

    return project


def decode(mixer: zoo.Mixer, prompt: torch.Tensor, tokens: list[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """Read the prompt, and return the seconds that the tokens take, and the last output."""
    state = mixer.step(prompt)[1]
    start = time.perf_counter()
    for token in tokens:
        y, state = mixer.step(token, state)
    return time.perf_counter() - start, y


@torch.no_grad()
def compare(name: str, batch: int, length: int) -> dict[str, object]:
    mixer, x = (
        zoo.create_mixer(name, dim=WIDTH, seq_len=length + TOKENS, causal=True),
        torch.randn(batch, length + TOKENS, WIDTH),
    )
    run, floor = (
        partial(decode, mixer, x[:, :length], [token.clone() for token in x[:, length:].split(1, 1)]),
        projections(batch),
    )
    check_close(name, run()[1], mixer(x)[:, -1:], 1e-4)
    rounds = [
        (run()[0] * 1e3, median_ms({"floor": floor}, rounds=3, warm_up=1)["floor"])
        for _ in range(3 if length > 64 else 7)
    ]
    own, floor_ms = sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]
    microseconds = {"token": round(1e3 * own / TOKENS, 1), "projections": round(1e3 * floor_ms / TOKENS, 1)}
    print(f"{name:16} batch {batch:2} after {length:6}: {microseconds}, {own / floor_ms:.1f} times", flush=True)
    return {
        "mixer": name,
        "batch": batch,
        "prompt": length,
        "microseconds": microseconds,
        "ratio": round(own / floor_ms, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mixers", nargs="+", default=[name for name in zoo.list_mixers() if name not in ("orchid", "identity")]
    )
    parser.add_argument("--short", action="store_true", help="only batch 1 after the short prompt")
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    set_allocator(is_plain=False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [compare(name, *case) for case in (CASES[:1] if arguments.short else CASES) for name in arguments.mixers]
    if arguments.out:
        write(arguments.out, {"format": 1, "width": WIDTH, "tokens": TOKENS, **machine("numba"), "rows": rows})


if __name__ == "__main__":
    main()
