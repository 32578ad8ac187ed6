"""Take the training steps of a conversion. First each mixer matches its layer, then the student the teacher."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.conversion.start import start_from
from zoo.conversion.teacher import Teacher
from zoo.data.batch import Batch
from zoo.mixers import Mixer
from zoo.mixers.base import call_with_mask
from zoo.runs.run import Run
from zoo.scoring.objectives import Regression
from zoo.training.step import Stepper

SMALL_WEIGHTS_LR, TEACHERS_WEIGHTS_LR = 6.0, 1 / 3  # multiples of the rate of a mixer's projections
INNER_LAYERS_WEIGHT, POOLED_WEIGHT = 0.2, 2.0  # in an encoder's loss, beside its last layer
COMMON_TOKENS, COUNTED_BATCHES = 6144, 200


class _Converting(Stepper):
    """This base class starts the student as a copy of the teacher, and trains it without dropout."""

    can_be_captured = False

    def __init__(self, teacher: Teacher, run: Run, micro_batch_size: int) -> None:
        super().__init__(run, micro_batch_size, Regression())
        self.teacher, self.mixers = teacher, self.model.backbone.mixers()
        self.model.backbone.reads_pairs = teacher.model.backbone.reads_pairs = True  # some batches are pairs
        self.model.eval().load_state_dict(teacher.model.state_dict(), strict=False)

    def lr_scale(self, name: str, weight: Tensor) -> float:
        if ".mixer." not in name:
            return TEACHERS_WEIGHTS_LR
        return 1 if weight.numel() >= self.run.config.model.dim**2 // 2 else SMALL_WEIGHTS_LR

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.run.accelerator.autocast():
            loss = self._distance(batch.inputs)
        return loss, self.objective.count(batch.targets) * torch.stack([torch.ones_like(loss), loss.detach()])

    def _distance(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class LayerStepper(_Converting):
    """A LayerStepper fits each mixer to its layer. Each reads the teacher's input there, so they fit independently."""

    def __init__(self, teacher: Teacher, run: Run, micro_batch_size: int) -> None:
        super().__init__(teacher, run, micro_batch_size)
        seen = teacher.activations(self.batches[0].inputs.to(run.device), list(self.mixers))
        for number, mixer in self.mixers.items():
            start_from(mixer, teacher.projections(number), *seen[number])
        self.ema_model.load_state_dict(self.model.state_dict())
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(".mixer." in name)

    def _distance(self, tokens: Tensor) -> Tensor:
        seen = self.teacher.activations(tokens, list(self.mixers))
        return torch.stack([_relative(call_with_mask(self.mixers[n], x, None), y) for n, (x, y) in seen.items()]).mean()


class ModelStepper(_Converting):
    """A ModelStepper fits the whole student to the teacher.

    An encoder matches the hidden states and their mean. A decoder matches the next token's probabilities.
    """

    def __init__(self, matched: Mapping[int, Mixer], teacher: Teacher, run: Run, micro_batch_size: int) -> None:
        super().__init__(teacher, run, micro_batch_size)
        for number, mixer in self.mixers.items():
            if number in matched:
                mixer.load_state_dict(matched[number].state_dict())
        self.ema_model.load_state_dict(self.model.state_dict())
        if run.task.causal:
            self.model.head.requires_grad_(False)
            counts = torch.cat([self.batches[step].inputs.flatten() for step in range(COUNTED_BATCHES)]).bincount()
            self.common = counts.argsort(descending=True, stable=True)[:COMMON_TOKENS].to(run.device)

    def _distance(self, tokens: Tensor) -> Tensor:
        return self._between_predictions(tokens) if self.run.task.causal else self._between_states(tokens)

    def _between_states(self, tokens: Tensor) -> Tensor:
        def states(backbone: Any) -> tuple[Tensor, ...]:
            return backbone.model(**backbone.arguments(tokens), output_hidden_states=True).hidden_states[1:]

        got, wanted = states(self.model.backbone), states(self.teacher.model.backbone)
        *inner, last = map(_relative, got, wanted)
        pooled = 1 - F.cosine_similarity(got[-1].float().mean(1), wanted[-1].float().mean(1)).mean()
        return INNER_LAYERS_WEIGHT * sum(inner) + last + POOLED_WEIGHT * pooled

    def _between_predictions(self, tokens: Tensor) -> Tensor:
        """Return the KL divergence between teacher and student, over the common tokens and the batch's own.

        The logits of the whole vocabulary would cost more than the layers.
        """
        head: Any = self.teacher.model.head
        chosen = torch.cat([self.common, tokens.flatten()]).unique()
        weight, bias = head.weight[chosen], 0 if head.bias is None else head.bias[chosen]
        weight = weight - weight.mean(0)  # the softmax is the same, and bfloat16 keeps more of the logits' differences
        got, wanted = (
            (F.linear(model.features(tokens), weight).float() + bias).log_softmax(-1).flatten(0, 1)
            for model in (self.model, self.teacher.model)
        )
        return F.kl_div(got, wanted, reduction="batchmean", log_target=True)


def _relative(got: Tensor, wanted: Tensor) -> Tensor:
    """Return the mean squared error divided by the variance of `wanted`."""
    wanted = wanted.float()
    return F.mse_loss(got.float(), wanted) / F.mse_loss(wanted, wanted.mean((0, 1)).expand_as(wanted))
