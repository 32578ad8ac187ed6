"""Measure a converted model's quality, speed by length and state size, each beside the teacher's."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from zoo.conversion.teacher import StandIn, Teacher
from zoo.data.loader import TrainingBatches
from zoo.runs.model import Model
from zoo.runs.run import Run
from zoo.runs.sizes import state_bytes
from zoo.training.evaluate import score_split
from zoo.utils.profiling import hardware, median_ms

FORMAT = 1
LENGTHS, LEAST_TOKENS = (16, 64, 256, 1024, 4096), 512  # short inputs are timed in a batch
ROUNDS, CLEARLY = 3, 1.1  # rounds of timing, and the ratio of speeds that counts as clearly faster
FITTED_BATCHES, FITTED_EXAMPLES = 12, 4  # for the layers without mixing


def loss_with(stand_ins: Mapping[int, StandIn], teacher: Teacher, run: Run, split: str) -> float:
    """Return the teacher's loss on held-out text, with `stand_ins` in place of some of its attention layers."""
    with teacher.standing_in(stand_ins):
        return _loss(teacher.model, run, split)


def measure(teacher: Teacher, student: Model, run: Run) -> dict[str, Any]:
    """Return the content of `conversion.json`.

    Timing the two models changes them: their positions are left repeated, so that they take inputs of any length.
    """
    layers = student.backbone.record.layers
    batches = TrainingBatches(run.splits["train"], run.task.augment, run.config.seed, FITTED_EXAMPLES)
    sample = [batches[step].inputs.to(run.device) for step in range(FITTED_BATCHES)]
    losses = {
        "teacher": loss_with({}, teacher, run, "test"),
        "student": _loss(student, run, "test"),
        "no mixing": loss_with(teacher.without_mixing(sample, layers), teacher, run, "test"),
    }
    models = {"teacher": teacher.model, "student": student}
    states = {name: {length: state_bytes(one.backbone, length) for length in LENGTHS} for name, one in models.items()}
    times = _times(models)
    return {
        "format": FORMAT,
        "layers": layers,
        "metric": "perplexity" if run.task.causal else "cosine",
        "quality": {name: math.exp(min(loss, 700)) if run.task.causal else 1 - loss for name, loss in losses.items()},
        "by_length": [
            {"length": length}
            | {f"{name}_ms": times[length][name] for name in models}
            | {f"{name}_state_bytes": states[name][length] for name in models}
            for length in LENGTHS
        ],
        "hardware": hardware(run.device.type),
    }


def quality_in_words(outcome: Mapping[str, Any]) -> str:
    what, form = (
        ("Perplexity", ",.1f") if outcome["metric"] == "perplexity" else ("Cosine to the teacher's vector", ".3f")
    )
    teacher, student, floor = (format(outcome["quality"][name], form) for name in ("teacher", "student", "no mixing"))
    words = (
        f"{what} on held-out text: {student}. The teacher has {teacher}, and {floor} with no mixing in those layers."
    )
    gain = outcome["quality"]["student"] - outcome["quality"]["no mixing"]
    if (-gain if outcome["metric"] == "perplexity" else gain) <= 0:
        words += "\nSo the student is no better than no mixing. Convert again, with a higher trainer.max_steps."
    return words


def rows_by_length(outcome: Mapping[str, Any]) -> Iterator[list[str]]:
    yield ["tokens", "times as fast as the teacher", "state in KiB", "the teacher's"]
    for row in outcome["by_length"]:
        states = (f"{row[f'{name}_state_bytes'] / 1024:,.0f}" for name in ("student", "teacher"))
        yield [f"{row['length']:,}", f"{row['teacher_ms'] / row['student_ms']:.2f}", *states]


def break_even_in_words(outcome: Mapping[str, Any]) -> str:
    """Say from which length on the student is clearly faster, by interpolating between the lengths that were timed.

    Around a tie, the timer's noise would move that length by a factor of ten.
    """
    ratios = [(row["length"], row["teacher_ms"] / row["student_ms"]) for row in outcome["by_length"]]
    even = next(
        (length for place, (length, _) in enumerate(ratios) if min(r for _, r in ratios[place:]) > 1 / CLEARLY), None
    )
    if even is None:
        return f"It is slower than the teacher at {LENGTHS[-1]:,} tokens, the longest that was timed."
    words = f"It breaks even, to within {CLEARLY - 1:.0%}, from {even:,} tokens on"
    if ratios[-1][1] < CLEARLY:
        return f"{words}."
    for (shorter, low), (longer, high) in reversed(list(pairwise(ratios))):
        if low < CLEARLY:
            length = shorter * (longer / shorter) ** (math.log(CLEARLY / low) / math.log(high / low))
            return f"{words}, and is clearly faster from about {float(f'{length:.1g}'):,.0f}."
    return "It is faster than the teacher at every length."


def _loss(model: Model, run: Run, split: str) -> float:
    held_out = run.held_out(split, run.config.trainer.eval_examples)
    return score_split(model, run, held_out, run.config.trainer.batch_size)["loss"]


@torch.no_grad()
def _times(models: Mapping[str, Model]) -> dict[int, dict[str, float]]:
    """Time the backbones in float32. Attention is timed beyond its limit too, as if it had more positions."""
    from zoo.hf.positions import repeat_positions  # it needs an extra

    for model in models.values():
        if model.backbone.limit:
            repeat_positions(model.backbone.model, model.backbone.limit)
            model.backbone.limit = None
    times = {}
    for length in LENGTHS:
        tokens = torch.randint(4, (max(LEAST_TOKENS // length, 1), length), device=models["student"].device)
        times[length] = median_ms(
            {name: partial(one.features, tokens) for name, one in models.items()}, rounds=ROUNDS, warm_up=1
        )
    return times
