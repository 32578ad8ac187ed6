"""Choose the size of a microbatch, and check that it fits in memory.

Built-in modules are sized on the meta device, and probed on the CPU at a short length. A user's may need real values, a
GPU or the task's own length, so it is measured as training will use it.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from zoo.data.splits import Split
from zoo.runs.model import build_backbone, build_model, count_parameters, for_the_cpu
from zoo.runs.run import Run
from zoo.tasks import TASKS
from zoo.utils.errors import InputError
from zoo.utils.system import available_bytes, check_fits

CPU_MICROBATCH_TOKENS = 2**14  # a larger microbatch only overflows the CPU's cache
ACCELERATOR_MICROBATCH_TOKENS = 2**19
BYTES_PER_PARAMETER = 36  # weight, EMA, gradient, two moments, and their copies in a checkpoint
PEAK_OVER_SAVED = 1.5  # for the temporaries of the backward pass
PROBE_LENGTH, TRANSFORMER_PROBE_LENGTH = 256, 64


def check_backbone(run: Run) -> None:
    """Refuse a backbone with an impossible option or size, before any data is read."""
    check_fits("The model", _backbone_bytes(run), "Lower model.dim or model.depth.", run.device)


def choose_micro_batch_size(run: Run) -> int:
    """Return how many examples go through the model at once. The gradients of a batch's microbatches add up."""
    options, task, dim, device = run.config.trainer, run.task, run.config.model.dim, run.device
    output_bytes = 3 * run.output.nbytes  # the logits, their softmax and its gradient
    is_built_in = TASKS.is_built_in(run.config.task.name)
    ends = (
        0
        if run.config.pretrained
        else _parameter_bytes(lambda: nn.ModuleList([task.encoder(dim), task.head(dim)]), is_built_in)
    )
    fixed = ends + _backbone_bytes(run)
    check_fits("The model", fixed, "Lower model.dim, or the task's vocabulary.", device)
    check_fits("A batch", 8 * options.batch_size * task.seq_len, "Lower trainer.batch_size.")

    per_example = PEAK_OVER_SAVED * (_saved_per_token(run) * task.seq_len + output_bytes)
    if options.accumulate is None:
        tokens = CPU_MICROBATCH_TOKENS if device.type == "cpu" else ACCELERATOR_MICROBATCH_TOKENS
        most = min(tokens // task.seq_len, int((available_bytes(device) - fixed) / 2 / per_example))
        microbatches = math.ceil(options.batch_size / max(most, 1))
    else:
        microbatches = options.accumulate
    examples = math.ceil(options.batch_size / microbatches)
    if isinstance(train := run.splits["train"], Split) and train.lengths is not None:
        longest = int(train.lengths.max())
        size = fixed + per_example * longest / task.seq_len
        check_fits(f"A record of {longest:,} tokens", size, "Set task.max_length, or lower model.dim.", device)
    fix = "Raise trainer.accumulate, or leave it out." if examples > 1 else "Use a shorter task or a smaller model."
    check_fits(f"A microbatch of {examples} × {task.seq_len:,} tokens", fixed + examples * per_example, fix, device)
    return examples


def _backbone_bytes(run: Run) -> float:
    """Estimate the training memory of the backbone's parameters, from one block for each mixer whatever the depth."""
    if run.config.pretrained:
        return _parameter_bytes(run.untrained_model, not run.config.users_mixers)
    mixers, options = run.config.mixers, run.config.model
    depth = options.depth or max(len(mixers), 2)
    one_round = replace(options, depth=min(depth, len(mixers)))
    size = _parameter_bytes(lambda: build_backbone(mixers, one_round), not run.config.users_mixers)
    return size * depth / len(mixers)


def _parameter_bytes(build: Callable[[], nn.Module], is_built_in: bool) -> int:
    try:
        with torch.device("meta") if is_built_in else nullcontext():
            return BYTES_PER_PARAMETER * count_parameters(build())
    except RuntimeError as error:
        if "overflow" in str(error).lower():
            raise InputError("The model is too large for any memory. Lower model.dim.") from error
        raise


def _saved_per_token(run: Run) -> float:
    """Measure the bytes that autograd saves per token. The difference of two small batches leaves out the weights."""
    config = run.config
    if config.users_mixers:
        mixers, length, device = config.mixers, run.task.seq_len, run.device
    else:
        length, device = (
            min(run.task.seq_len, TRANSFORMER_PROBE_LENGTH if config.pretrained else PROBE_LENGTH),
            torch.device("cpu"),
        )
        mixers = tuple(spec.with_options(seq_len=length) for spec in for_the_cpu(config.mixers))
    backbone = (
        build_model(replace(config, mixers=mixers), run.task).backbone
        if config.pretrained
        else build_backbone(mixers, config.model)
    ).to(device)

    def saved_bytes(batch: int) -> int:
        storages = {}

        def record(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            x = torch.randn(batch, length, backbone.dim, device=device)
            backbone(x[..., 0].long().abs() if config.pretrained else x)
        return sum(storage.nbytes() for storage in storages.values())

    batch = 2 if length <= PROBE_LENGTH else 1  # a batch of one may skip copies, but a long example must stay small
    return max(saved_bytes(batch + 1) - saved_bytes(batch), 1) / length
