"""Score a model, a microbatch at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.loader import shard_for_rank
from zoo.data.splits import Split
from zoo.runs.run import Run
from zoo.scoring.breakdown import accuracies, count_by
from zoo.scoring.metrics import ACCURACY
from zoo.scoring.noise import standard_error, tally_by_example
from zoo.scoring.objectives import MetricSums, Objective
from zoo.training.distributed import all_reduce_sum
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed


def sums_of(outputs: Tensor, run: Run, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a microbatch's mean loss and the objective's sums, with no host sync."""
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
) -> dict[str, Any]:
    """Return the scores on a held-out split, and any "details" by class. `pause` is called between microbatches."""

    def scores_on(split: Split) -> dict[str, Any]:
        return score_split(model, run, split, micro_batch_size, pause)

    with global_seed(run.config.seed, name):
        split = run.held_out(name, run.config.trainer.eval_examples)
        scores = scores_on(split)
        return scores | run.task.more_scores(split, scores["loss"], lambda part: scores_on(part)["loss"])


@torch.no_grad()
def score_split(
    model: nn.Module, run: Run, split: Split, micro_batch_size: int, pause: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    model.eval()
    objective, accelerator = run.objective, run.accelerator
    own = split.select(shard_for_rank(len(split), accelerator.process_index, accelerator.num_processes))
    sums = torch.zeros(len(objective.sum_names), dtype=sum_dtype(run.device), device=run.device)
    kept, counts, tallies = [], [], []
    for batch in own.microbatches(micro_batch_size, run.task.seq_len):
        objective.check(batch.targets, run.output.shape[-1])
        if objective.count(batch.targets):
            on_device = batch.to(run.device)
            outputs = model(on_device.inputs, on_device.mask)
            sums += sums_of(outputs, run, on_device)[1]
            if (reported := objective.kept_for_report(outputs.float(), on_device.targets)) is not None:
                kept.append([tensor.cpu() for tensor in reported])
            if properties := run.task.target_properties(batch.inputs, batch.targets):
                counts += count_by(properties, outputs, batch.targets)
            if objective.primary is ACCURACY and batch.targets.ndim > 1:
                tallies.append(tally_by_example(outputs, on_device.targets))
        pause()
    scores, kept = objective.means(read_sums(sums, objective, run)), accelerator.gather_lists(kept)
    if by_example := accelerator.gather_lists([row for tally in tallies for row in tally.tolist()]):
        scores["standard_error"] = standard_error(by_example)
    if details := accuracies(accelerator.gather_lists(counts)):
        return scores | {"details": details}
    return scores | (objective.report(*map(torch.cat, zip(*kept, strict=True))) if kept else {})
