"""Count the sizes by which models are compared fairly: their parameters, and the state that they must keep."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ess.auditing.capture import branches_of, left_as_found
from ess.operators import Operator, Product, Softmax, StateSpace
from zoo.mixers.base import Mixer, StructuredMixer
from zoo.models import Backbone
from zoo.models.backbone import as_specs
from zoo.runs.model import build_model, count_parameters
from zoo.settings.identity import Stored
from zoo.settings.schema import RunConfig
from zoo.tasks import TASKS, Task
from zoo.utils.errors import InputError

FLOAT32_BYTES = 4


def with_parameter_count(config: RunConfig, task: Task) -> RunConfig:
    """Return the config with the width of the MLPs that brings the whole model nearest to `model.parameters`."""
    options, wanted = config.model, config.model.parameters or 0
    unit = options.mlp_blocks if options.mlp.endswith("block_diagonal") else 1
    is_built_in = TASKS.is_built_in(config.task.name) and not config.users_mixers  # a user's may need real values

    def with_units(units: int) -> RunConfig:
        return replace(config, model=replace(options, mlp_ratio=units * unit / options.dim))

    with torch.device("meta") if is_built_in else nullcontext():
        least, more = (count_parameters(build_model(with_units(units), task)) for units in (1, 2))
    if least == more:
        raise InputError(
            "model.parameters sets the width of the MLPs, but model.mlp=none removes them. Leave one of the two out."
        )
    if wanted < least:
        cause = f"With the narrowest MLPs, {config.mixer_name} has {least:,} parameters."
        raise InputError(f"{cause} Raise model.parameters, or lower model.dim or the mixer's sizes.")
    return with_units(1 + round((wanted - least) / (more - least)))


def state_bytes(backbone: Any, length: int) -> int | None:
    """Count the bytes of float32 state that the model keeps to go on after `length` tokens, or None if unknown."""
    x = next(backbone.parameters()).new_zeros(1, length, backbone.dim)
    with left_as_found(backbone):
        try:
            numbers = sum(_state_of(mixer, x) for mixer in backbone.mixers().values())
        except Exception:  # training may call neither a user's `realize` nor `step`, and no run is lost over them
            return None
    if isinstance(backbone, Backbone):
        return FLOAT32_BYTES * (numbers + sum(_past_of_convs(block.children(), length) for block in backbone.blocks))
    return FLOAT32_BYTES * (numbers + backbone.attention_state(length))


def short_conv_taps(stored: Stored) -> str:
    """Return the taps of the block's short convolution and of the mixer's own, such as `3 + 4`."""
    own = "/".join(dict.fromkeys(str(spec.get("short_conv") or 0) for spec in as_specs(stored["mixer"])))
    return " + ".join(taps for taps in (str(stored["model"]["short_conv"]), own) if taps != "0") or "none"


def _past_of_convs(modules: Iterable[nn.Module], length: int) -> int:
    convs = (module for module in modules if isinstance(module, nn.Conv1d))
    return sum(min((conv.kernel_size[0] - 1) * conv.dilation[0], length) * conv.in_channels for conv in convs)


def _state_of(mixer: Mixer, x: Tensor) -> int:
    """Count the numbers in a mixer's state, from its operators or else from what its `step` returns.

    A mixer with neither is taken to keep every input.
    """
    if hasattr(mixer, "realize"):
        branches = branches_of(mixer.realize(x)).values()  # type: ignore[operator]
        parts = mixer.children() if isinstance(mixer, StructuredMixer) else mixer.modules()  # ours nest only filters
        beside = _past_of_convs(parts, x.shape[1]) + getattr(mixer, "state_beside_operators", 0)
        return beside + sum(_state_of_operator(*branch) for branch in branches)
    if type(mixer).step is not Mixer.step:
        tensors = [leaf for leaf in tree_leaves(mixer.step(x)[1]) if isinstance(leaf, Tensor)]
        return sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors)
    return x.numel()


def _state_of_operator(op: Operator, width: int) -> int:
    """Count the numbers in an operator's state, where `width` channels share each of its matrices."""
    if isinstance(op, Product):
        return sum(_state_of_operator(factor, width * op.groups // factor.groups) for factor in op.factors)
    if op.state_size is not None:
        is_complex = isinstance(op, StateSpace) and any(tensor.is_complex() for tensor in op.tensors())
        return op.state_size * op.groups * width * (1 + is_complex)
    positions = op.length if op.reach is None else min(op.reach, op.length)
    return positions * op.groups * (width + (op.key.shape[-1] if isinstance(op, Softmax) else 0))
