"""The Mamba layer beside mambapy, on a CPU."""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from mambapy.mamba import MambaBlock, MambaConfig

from benchmarks.common import in_new_process, machine, set_allocator
from zoo.mixers import Mamba
from zoo.utils.profiling import both_passes, check_close, median_ms

SHAPES = [(32, 130, 64), (4, 4098, 64)]  # (B, L, D)


def compare(shape: Sequence[int]) -> dict[str, object]:
    layers = {"zoo": Mamba(shape[2]), "mambapy": MambaBlock(MambaConfig(d_model=shape[2], n_layers=1))}
    layers["mambapy"].load_state_dict(layers["zoo"].state_dict())
    x, dy = torch.randn(*shape, requires_grad=True), torch.randn(*shape)
    steps = {name: partial(both_passes, partial(f, x), (x, *f.parameters()), dy) for name, f in layers.items()}
    for got, expected in zip(steps["zoo"]()[:2], steps["mambapy"]()[:2], strict=True):
        check_close("Mamba", got, expected, 1e-4)
    with torch.no_grad():
        forward_ms = median_ms({name: partial(layer, x) for name, layer in layers.items()})
    ms = median_ms(steps)
    speedup = round(ms["mambapy"] / ms["zoo"], 2)
    print(f"{tuple(shape)!s:16} {ms['zoo']:7.1f} ms, {speedup} times as fast as mambapy")
    return {"shape": shape, "forward_ms": forward_ms, "forward_backward_ms": ms, "speedup": speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--plain-allocator", action="store_true", help="as for a program that only imports a layer")
    arguments = parser.parse_args()
    set_allocator(arguments.plain_allocator)
    out = arguments.out
    rows = [in_new_process(compare, shape) for shape in SHAPES]
    if out:
        report = {"format": 1, "dtype": "float32", **machine("mambapy"), "rows": rows}
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
