"""The size of a microbatch, and whether that fits in memory."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from zoo.runs.model import build_backbone, count_parameters, for_the_cpu
from zoo.settings.schema import RunConfig
from zoo.tasks import Task
from zoo.utils.errors import InputError
from zoo.utils.system import available_bytes, check_fits

CPU_MICROBATCH_TOKENS = 2**14  # more than this only leaves the cache
ACCELERATOR_MICROBATCH_TOKENS = 2**19
BYTES_PER_PARAMETER = 36  # weight, average, gradient, two moments, and their copies in a checkpoint
PEAK_OVER_SAVED = 1.5  # for the temporaries of the backward pass
PROBE_LENGTH = 256


def check_backbone(config: RunConfig, device: torch.device) -> None:
    """Meet an impossible option or size before any data is read."""
    depth = config.model["depth"] or len(config.mixers)
    one_round = config.model | {"depth": min(depth, len(config.mixers))}
    size = _parameter_bytes(lambda: build_backbone(config.mixers, one_round)) * depth / len(config.mixers)
    check_fits("The model", size, "Lower model.dim or model.depth.", device)


def choose_micro_batch_size(config: RunConfig, task: Task, device: torch.device) -> int:
    """A batch is split into microbatches of this size, whose gradients add up."""
    options, dim = config.trainer, config.model["dim"]
    ends = _parameter_bytes(lambda: nn.ModuleList([task.encoder(dim), task.head(dim)]))
    fixed = ends + _parameter_bytes(lambda: build_backbone(config.mixers, config.model))
    check_fits("The model", fixed, "Lower model.dim, or the task's vocabulary.", device)
    check_fits("A batch", 8 * options.batch_size * task.seq_len, "Lower trainer.batch_size.")

    per_example = PEAK_OVER_SAVED * (_saved_per_token(config, task, device) * task.seq_len + _output_bytes(task, dim))
    if options.accumulate is None:
        tokens = CPU_MICROBATCH_TOKENS if device.type == "cpu" else ACCELERATOR_MICROBATCH_TOKENS
        most = min(tokens // task.seq_len, int((available_bytes(device) - fixed) / 2 / per_example))
        microbatches = math.ceil(options.batch_size / max(most, 1))
    else:
        microbatches = options.accumulate
    examples = math.ceil(options.batch_size / microbatches)
    fix = "Raise trainer.accumulate, or leave it out." if examples > 1 else "Use a shorter task or a smaller model."
    check_fits(f"A microbatch of {examples} × {task.seq_len:,} tokens", fixed + examples * per_example, fix, device)
    return examples


def _parameter_bytes(build: Callable[[], nn.Module]) -> int:
    try:
        with torch.device("meta"):
            return BYTES_PER_PARAMETER * count_parameters(build())
    except (NotImplementedError, RuntimeError) as error:
        if "overflow" in str(error).lower():
            raise InputError("The model is too large for any memory. Lower model.dim.") from error
        return 0  # a user's constructor that reads values cannot be sized without building it


def _saved_per_token(config: RunConfig, task: Task, device: torch.device) -> float:
    with suppress(AssertionError, RuntimeError, ValueError):  # a user's mixer may take only the task's own length
        return _probe(config, min(task.seq_len, PROBE_LENGTH))
    try:
        return _probe(config, task.seq_len)
    except Exception:
        if device.type == "cpu":
            raise
        return 1  # the probe is on the CPU, where a user's GPU kernel cannot run


def _probe(config: RunConfig, length: int) -> float:
    """What autograd keeps per token, measured on two small batches. Their difference leaves out the weights."""
    backbone = build_backbone([spec | {"seq_len": length} for spec in for_the_cpu(config.mixers)], config.model)

    def saved_bytes(batch: int) -> int:
        storages = {}

        def record(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            backbone(torch.randn(batch, length, backbone.dim))
        return sum(storage.nbytes() for storage in storages.values())

    return max(saved_bytes(3) - saved_bytes(2), 1) / length


def _output_bytes(task: Task, dim: int) -> int:
    """The scores of one example, their softmax and its gradient."""
    try:
        with torch.device("meta"):
            return 3 * task.head(dim).eval()(torch.empty(1, task.seq_len, dim)).nbytes
    except (NotImplementedError, RuntimeError):  # a user's head that reads values
        return 0
