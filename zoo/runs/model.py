"""The model of a run: a task's encoder and head around the backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.mixers.base import takes_mask
from zoo.models import Backbone
from zoo.settings.plugins import PathLike
from zoo.settings.schema import RunConfig
from zoo.tasks import Task
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.seeding import global_seed


class Model(nn.Module):
    """From a batch of the task's inputs to its outputs. `labels` names the classes, where they have names."""

    def __init__(self, config: RunConfig, task: Task) -> None:
        super().__init__()
        self.task, self.labels = task, task.labels
        self.encoder = task.encoder(config.model["dim"])
        self.backbone = build_backbone(config.mixers, config.model)
        self.head = task.head(config.model["dim"])
        self.head_takes_mask = takes_mask(self.head)

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.backbone(self.encoder(inputs), mask)
        if mask is None:
            return self.head(x)
        if self.head_takes_mask:
            return self.head(x, mask=mask)
        outputs = self.head(x)
        if outputs.ndim < 3:
            raise InputError("This head would pool the padding. Give its forward a mask argument, (B, L) bool.")
        return outputs

    def preprocess(self, *files: PathLike) -> Tensor:
        """Image or audio files as a batch of inputs, read as in training."""
        if not files:
            raise InputError("Name at least one file.")
        device = next(self.parameters()).device
        return torch.stack([self.task.read(user_path(file)) for file in files]).to(device)


def build_model(config: RunConfig, task: Task) -> Model:
    """The untrained model. It is the same every time, random tensors outside the state dict included."""
    with global_seed(config.seed, "weights"):
        return Model(config, task)


def build_backbone(mixers: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> Backbone:
    try:
        return Backbone(mixers, **options)
    except ValueError as error:
        raise InputError(f"Cannot build {'+'.join(spec['name'] for spec in mixers)}: {error}") from error


def for_the_cpu(mixers: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The mixers without their GPU kernels, for the checks that run before the model is on its device."""
    return [spec | {"backend": "torch"} if spec.get("backend") == "triton" else spec for spec in mixers]


def count_parameters(module: nn.Module) -> int:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("Lazy modules cannot be trained here. Give the layer its input size, as in nn.Linear.")
    return sum(parameter.numel() for parameter in module.parameters())
