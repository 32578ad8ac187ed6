"""Fit a student's mixers to a teacher's. Each layer reads its teacher's input, so the layers fit independently.

operators     ‖(T − T') z‖² / ‖T z‖², for Gaussian z: in the mean, the same of the matrices' Frobenius norms,
              at a cost that is linear in the length
activations   ‖y − y'‖² / ‖y‖², of the mixers' outputs
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ess.metrics import as_operator
from zoo.data.batch import Batch
from zoo.mixers.base import StructuredMixer
from zoo.mixers.execute import apply_operator
from zoo.runs.model import Model
from zoo.runs.run import Run
from zoo.scoring.objectives import Regression
from zoo.training.step import Stepper
from zoo.utils.errors import InputError

OPERATOR_SHARE = 1 / 3  # of the steps


class MatchingStepper(Stepper):
    """A MatchingStepper trains a student, which starts with the teacher's weights and first state entries."""

    can_be_captured = False  # its loss function changes during training

    def __init__(self, teacher: Model, run: Run, micro_batch_size: int) -> None:
        super().__init__(run, micro_batch_size, Regression())
        self.teacher, config = teacher.to(run.device).eval(), run.config
        own, theirs = self.model.state_dict(), teacher.state_dict()
        self.layers = []
        for n, block in enumerate(teacher.backbone.blocks):
            prefix, mixer = f"backbone.blocks.{n}.mixer.", block.get_submodule("mixer")
            smaller = [name for name in mixer.state_dict() if theirs[prefix + name].shape != own[prefix + name].shape]
            if smaller:
                self.layers.append(n)
                size = config.mixers[n % len(config.mixers)]["state_size"]
                kept = mixer._entries_kept(size) if isinstance(mixer, StructuredMixer) else {}
                for name in smaller:  # a user's mixer does not say which entries to keep, so they start afresh
                    theirs[prefix + name] = theirs[prefix + name][kept[name]] if name in kept else own[prefix + name]
        if not self.layers:
            raise InputError(f"No weight of {config.mixer_name} depends on its state_size, so there is nothing to fit.")
        for model in (self.model, self.ema_model):
            model.load_state_dict(theirs)

    def advance(self, step: int, batch: Batch) -> None:
        self.distance = _between_operators if step < OPERATOR_SHARE * self.options.max_steps else _between_activations
        super().advance(step, batch)

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        mask = {} if batch.mask is None else {"mask": batch.mask}
        with self.run.accelerator.autocast():
            loss = torch.stack([self.distance(*layer, **mask) for layer in self._paired(batch)]).mean()
        return loss, batch.size * torch.stack([torch.ones_like(loss), loss.detach()])

    def _paired(self, batch: Batch) -> Iterator[tuple[Any, Any, Tensor]]:
        """Yield the student's mixer, the teacher's and their input, for each layer that shrinks."""
        students: Any = self.model.backbone.blocks
        teachers: Any = self.teacher.backbone.blocks
        with torch.no_grad():
            streams = [self.teacher.encode(batch.inputs, batch.mask)]
            for block in teachers[: self.layers[-1]]:
                streams.append(block(streams[-1], batch.mask))
        for n in self.layers:
            yield students[n].mixer, teachers[n].mixer, teachers[n].mixer_norm(streams[n]).detach()


def _between_operators(student: Any, teacher: Any, x: Tensor, **mask: Tensor) -> Tensor:
    with torch.no_grad():
        op, values = next(iter(teacher.realize(x, **mask).branches.values()))
        probe = torch.randn_like(values)
        wanted = apply_operator(as_operator(op), probe)
    op, _ = next(iter(student.realize(x, **mask).branches.values()))
    return _relative_error(apply_operator(as_operator(op), probe), wanted)


def _between_activations(student: Any, teacher: Any, x: Tensor, **mask: Tensor) -> Tensor:
    with torch.no_grad():
        wanted = teacher(x, **mask)
    return _relative_error(student(x, **mask), wanted)


def _relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    """Return the relative squared error as a mean over examples, so it does not depend on how a batch is split."""
    error, scale = (tensor.float().square().flatten(1).sum(1) for tensor in (got - wanted, wanted))
    return (error / scale.clamp(min=1e-30)).mean()
