"""The Orchid layer on a batch in which all lengths differ, beside the same batch unpadded."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import zoo
from benchmarks.common import Setup
from zoo.bench.phases import training_step
from zoo.utils.profiling import check_close, median_ms

SHAPES = {  # (B, L, D)
    "cpu": [(64, 128, 64), (32, 512, 64), (8, 2048, 64)],
    "gpu": [(64, 128, 768), (32, 512, 768), (8, 2048, 768)],
    "dry": [(2, 8, 8)],
}


def rows(setup: Setup) -> Iterator[dict[str, Any]]:
    for batch, length, width in SHAPES[setup.name]:
        layer = zoo.create_mixer("orchid", dim=width, seq_len=length).to(setup.device)
        x = torch.randn(batch, length, width, device=setup.device, requires_grad=True)
        lengths = torch.linspace(length // 2 + 1, length, batch).round().long()
        mask = (torch.arange(length) < lengths[:, None]).to(setup.device)
        step_of = partial(training_step, weights=list(layer.parameters()), dtype=setup.dtype)
        steps = {"unpadded": step_of(layer, x), "padded": step_of(partial(layer, mask=mask), x)}
        alone = step_of(layer, x[:1, : lengths[0]])()[0]
        check_close("padded", steps["padded"]()[0][:1, : lengths[0]], alone, 1e-4 if setup.name == "cpu" else 5e-2)
        yield {"shape": list(x.shape), "ms": median_ms(steps, rounds=41, seconds=setup.seconds), "left_out": {}}
