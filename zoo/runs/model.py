"""Build the model of a run, which is a task's encoder and head around the backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data.sources.memory import Data
from zoo.mixers.base import takes_mask
from zoo.models import Backbone
from zoo.models.strands import Compute
from zoo.scoring.objectives import Objective
from zoo.settings.schema import ModelOptions, RunConfig, Spec
from zoo.tasks import Task
from zoo.tasks.reading import reader_of
from zoo.tasks.text import LanguageModel
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed


class Model(nn.Module):
    """A Model maps a batch of the task's inputs to outputs. `labels` names the classes, where they have names."""

    backbone: Any  # a `Backbone`, or for a pretrained transformer a `TransformerBackbone`
    objective: Objective | None = None  # what its outputs mean, where the run's folder says so

    def __init__(self, config: RunConfig, task: Task) -> None:
        super().__init__()
        self.task, self.task_name, self.labels = task, config.task.name, task.labels
        self.pretrained = config.pretrained
        if config.pretrained is None:
            self.encoder = task.encoder(config.model.dim)
            self.backbone = build_backbone(config.mixers, config.model)
            self.head = task.head(config.model.dim)
            if isinstance(task, LanguageModel) and task.head_kind == "tied":
                self.encoder.weight = self.head.weight  # the head's scale suits both at the start
        else:
            self.encoder, self.backbone, self.head = _transformer_parts(config, task)
        self.strands = task.both_strands()
        self.encoder_takes_mask, self.head_takes_mask = takes_mask(self.encoder), takes_mask(self.head)
        self.to_units: Callable[[Tensor], Tensor] = _unchanged  # `zoo.load` sets it, for scaled targets

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.to_units(self.outputs(inputs, mask))

    def outputs(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the head's outputs. Targets keep their scaling, which the objective undoes."""
        return self.on_both_strands(lambda x, mask: self.read_out(self.features(x, mask), mask), inputs, mask)

    def on_both_strands(self, compute: Compute, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """Call `compute`, and average it over both strands if the run reads both strands of DNA."""
        return compute(inputs, mask) if self.strands is None else self.strands(compute, inputs, mask)

    def encode(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.encoder(inputs, mask=mask) if self.encoder_takes_mask and mask is not None else self.encoder(inputs)

    def features(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the backbone's output, (B, L, dim)."""
        return self.backbone(self.encode(inputs, mask), mask)

    def read_out(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self.head(x)
        if self.head_takes_mask:
            return self.head(x, mask=mask)
        outputs = self.head(x)
        if outputs.ndim < 3:
            raise InputError("This head would pool the padding. Give its forward a mask argument, (B, L) bool.")
        return outputs

    def preprocess(self, *data: Data, with_mask: bool = False) -> Any:
        """Return the records of files or of data in memory as a batch of inputs, read as in training.

        Args:
            *data: What `zoo.predict` takes.
            with_mask: Pad records that differ in length, and return the inputs and their mask, (B, L) bool.
        """
        reader = reader_of(self.task)
        named = [pair for source in data for pair in reader.records(source)]
        records = [record for _, record in named if record is not None]
        if not records:
            raise InputError("Name at least one file, or give at least one record that is not empty.")
        if with_mask and (empty := [name for name, record in named if record is None]):
            raise InputError(f"{empty[0]} is empty, so it would have no row. Leave it out, or use zoo.predict.")
        inputs, mask = reader.collate(records)
        if not with_mask:
            if mask is not None and not mask.all():
                raise InputError("These inputs differ in length. Add with_mask=True, or use zoo.predict.")
            return inputs.to(self.device)
        if mask is None:
            with torch.no_grad():  # only the encoder knows how many tokens an input gives
                mask = torch.ones(len(inputs), self.encode(inputs[:1].to(self.device)).shape[1], dtype=torch.bool)
        return inputs.to(self.device), mask.to(self.device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _transformer_parts(config: RunConfig, task: Task) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Return the encoder, the backbone and the head. The backbone embeds the tokens itself."""
    import zoo.hf  # noqa: F401 (it checks the extra)
    from zoo.pretrained.backbone import TransformerBackbone, build_transformer

    assert config.pretrained is not None
    whole = build_transformer(config.pretrained, config.mixers[0], with_head=bool(task.causal))
    head = whole.get_output_embeddings() if task.causal else task.head(config.model.dim)
    schema = task.data_schema()
    is_on_pairs = schema is not None and schema.targets is not None and len(schema.roles.input) == 2
    return nn.Identity(), TransformerBackbone(whole.base_model, config.pretrained, is_on_pairs), head


def _unchanged(outputs: Tensor) -> Tensor:
    return outputs


def build_model(config: RunConfig, task: Task) -> Model:
    """Return the untrained model. It is the same every time, random tensors outside the state dict included."""
    with global_seed(config.seed, "weights"):
        return Model(config, task)


def build_backbone(mixers: Sequence[Spec], options: ModelOptions) -> Backbone:
    try:
        return Backbone(mixers, **options.for_backbone())
    except ValueError as error:
        raise InputError(f"Cannot build {'+'.join(spec.name for spec in mixers)}: {error}") from error


def for_the_cpu(mixers: Sequence[Spec]) -> list[Spec]:
    """Return the mixers without their GPU kernels, for the checks that run before the model is on its device."""
    gpu_only = ("triton", "flash-attn")
    return [spec.with_options(backend="torch") if spec.get("backend") in gpu_only else spec for spec in mixers]


def count_parameters(module: nn.Module) -> int:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("Lazy modules cannot be trained here. Give the layer its input size, as in nn.Linear.")
    return sum(parameter.numel() for parameter in module.parameters())
