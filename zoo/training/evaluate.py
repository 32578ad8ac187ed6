"""Scoring a model, a microbatch at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.loader import shard_for_rank
from zoo.data.splits import Split
from zoo.runs.run import Run
from zoo.tasks.objectives import MetricSums, Objective
from zoo.training.distributed import all_reduce_sum
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed


def forward(model: nn.Module, run: Run, batch: Batch) -> tuple[Tensor, Tensor]:
    """A microbatch's mean loss and the objective's sums, with no host sync."""
    outputs = model(batch.inputs, batch.mask)
    loss, dtype = run.task.loss(outputs, batch.targets), sum_dtype(outputs.device)
    sums = run.objective.sums(outputs.detach(), batch.targets, loss.detach().reshape(()).to(dtype))
    return loss, torch.stack([value.to(dtype) for value in sums])


def read_sums(sums: Tensor, objective: Objective, run: Run) -> MetricSums:
    """Bring sums to the host, and add those of the other processes."""
    named = dict(zip(objective.sum_names, all_reduce_sum(sums.tolist(), run.accelerator), strict=True))
    if not named["scored"]:
        raise InputError(f"{type(run.task).__name__} gave a batch in which no target is scored.")
    return named


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def evaluate(
    model: nn.Module, run: Run, name: str, micro_batch_size: int, pause: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """The scores on a held-out split, with the task's further ones. `pause` is called between microbatches."""

    def scores_on(split: Split) -> dict[str, float]:
        return score_split(model, run, split, micro_batch_size, pause)

    with global_seed(run.config.seed, name):
        split = run.held_out(name, run.config.trainer.eval_examples)
        scores = scores_on(split)
        return scores | run.task.more_scores(split, scores["loss"], lambda part: scores_on(part)["loss"])


@torch.no_grad()
def score_split(
    model: nn.Module, run: Run, split: Split, micro_batch_size: int, pause: Callable[[], None] = lambda: None
) -> dict[str, float]:
    model.eval()
    objective, accelerator = run.objective, run.accelerator
    own = split.select(shard_for_rank(len(split), accelerator.process_index, accelerator.num_processes))
    sums = torch.zeros(len(objective.sum_names), dtype=sum_dtype(run.device), device=run.device)
    for batch in own.batches(micro_batch_size):
        objective.check(batch.targets, run.output.shape[-1])
        if objective.count(batch.targets):
            sums += forward(model, run, batch.to(run.device))[1]
        pause()
    return objective.means(read_sums(sums, objective, run))
