"""One step of `zoo train` with its defaults, the batch's preparation included."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.common import RECALL_SHAPE, Setup
from zoo.bench.options import MIXERS
from zoo.utils.errors import first_line
from zoo.utils.profiling import median_ms

STEPS = {"cpu": 2, "gpu": 20, "dry": 1}  # in one timing. On a GPU, the host runs ahead of the device within it


def rows(setup: Setup) -> Iterator[dict[str, Any]]:
    count = STEPS[setup.name]
    for mixer in MIXERS:
        steps, left_out = {}, {}
        for label in ("eager",) if setup.name == "cpu" else ("graph", "eager"):
            try:
                steps[label] = _steps(mixer, label == "graph", count, setup)
            except Exception as error:  # a machine may lack the trainer's libraries
                left_out[label] = first_line(error)
        ms = {label: round(total / count, 3) for label, total in median_ms(steps, seconds=setup.seconds).items()}
        yield {"label": mixer, "shape": list(RECALL_SHAPE), "ms": ms, "left_out": left_out}


def _steps(mixer: str, as_graph: bool, count: int, setup: Setup) -> Callable[[], object]:
    from zoo.runs.run import Run
    from zoo.training.step import Stepper

    run = Run.create({"mixer": mixer, "trainer.cuda_graph": as_graph, "trainer.device": setup.device.type})
    stepper = Stepper(run, run.config.trainer.batch_size)

    def take(count: int) -> None:
        for step in range(count):
            stepper.advance(step, stepper.batches[step])
        stepper.read_metrics()

    take(count)
    if stepper.graph is not None and stepper.graph.why_eager:
        raise RuntimeError(stepper.graph.why_eager)
    return partial(take, count)
