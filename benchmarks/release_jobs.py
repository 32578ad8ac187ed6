"""The process behind `benchmarks.release`. It reads jobs from its input, and uses only what both commits have."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import zoo
import zoo.ops

Work = Callable[[], Sequence[Tensor]]
MIN_SECONDS = 0.1  # of one timing, which repeats quick work


def layer(
    name: str, shape: Sequence[int], *, is_padded: bool = False, is_autocast: bool = False, is_forward: bool = False
) -> Work:
    batch, length, width = shape
    mixer, x = zoo.create_mixer(name, dim=width, seq_len=length), torch.randn(shape, requires_grad=True)
    lengths = torch.linspace(0.7 * length, length, batch).round()  # all differ, as in a batch of `task=classify`
    mask = torch.arange(length) < lengths[:, None] if is_padded else None

    def forward() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            return mixer(x, mask)

    return _passes(forward, [x, *mixer.parameters()], is_forward)


def op(name: str, shape: Sequence[int], *, is_forward: bool) -> Work:
    u, gate, weights = (torch.randn(shape, requires_grad=True) for _ in range(3))
    return _passes(lambda: getattr(zoo.ops, name)(u, weights, post_gate=gate), [u, gate, weights], is_forward)


def step(name: str) -> Work:
    """Take the steps of `zoo train mixer=NAME`, the preparation of each batch included."""
    from zoo.runs.run import Run
    from zoo.training.step import Stepper

    run = Run.create({"mixer": name, "trainer.device": "cpu"})
    stepper, numbers = Stepper(run, run.config.trainer.batch_size), itertools.count()

    def take() -> list[Tensor]:
        number = next(numbers)
        stepper.advance(number, stepper.batches[number])
        sums, norm = stepper.read_metrics()
        return [torch.tensor([sums["loss"] / sums["scored"], norm])]

    return take


def _passes(forward: Callable[[], Tensor], leaves: list[Tensor], is_forward: bool) -> Work:
    if is_forward:
        return torch.no_grad()(lambda: [forward()])
    dy = torch.randn_like(forward())
    return lambda: [y := forward(), *torch.autograd.grad(y, leaves, dy)]


def _seconds(work: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    for line in sys.stdin:
        job: dict[str, Any] | None = json.loads(line)
        if job is not None:
            torch.manual_seed(0)
            work = {"layer": layer, "op": op, "step": step}[job.pop("work")](**job)
            answer: object = torch.cat([result.flatten()[:200].float() for result in work()[:2]]).tolist()
            repeats = max(round(MIN_SECONDS / _seconds(work, 2)), 1)
        else:
            answer = _seconds(work, repeats)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
