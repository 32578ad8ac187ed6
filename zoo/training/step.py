"""The model, its optimizer and its EMA, and one step of them. Several processes share each batch."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor

from zoo.mixers.penalty import DecayPenalty
from zoo.ops.dispatch import hardware
from zoo.runs.data import Data
from zoo.runs.model import build_backbone, build_model, for_the_cpu
from zoo.settings.schema import RunConfig
from zoo.tasks.base import Examples
from zoo.training.cuda_graph import GraphedStep, Recorder
from zoo.training.ema import ema_weight, update_ema
from zoo.training.evaluate import MetricSums, Scorer, count_scored, microbatches_for_rank, sum_dtype, to_device
from zoo.training.optimizer import bind_lr, build_optimizer, learning_rate
from zoo.utils.seeding import derive_seed, global_seed


def check_decay_penalty(config: RunConfig) -> None:
    """Refuse mixers without a learned decay before a run has a folder."""
    if config.trainer.decay_penalty:
        backbone = build_backbone(for_the_cpu(config.mixers), config.model)
        with DecayPenalty(backbone) as penalty:
            backbone(torch.zeros(1, config.mixers[0]["seq_len"], backbone.dim))
            penalty()


class Stepper:
    """`advance` queues a step and never waits for the device. Only `read_metrics` does."""

    can_be_captured = True

    def __init__(self, config: RunConfig, data: Data, accelerator: Accelerator, micro_batch_size: int) -> None:
        self.seed, self.options, self.data, self.scorer = config.seed, config.trainer, data, Scorer(data.task)
        self.accelerator, self.micro_batch_size, device = accelerator, micro_batch_size, accelerator.device
        self.model, ema_model = (build_model(config, data.task).to(device) for _ in range(2))
        self.ema_model = accelerator.prepare_model(ema_model, evaluation_mode=True)
        self.lr = torch.tensor(self.options.lr, dtype=torch.float32, device=device)
        optimizer = build_optimizer(self.model, self.options, self.lr)
        self.prepared, self.optimizer = accelerator.prepare(self.model, optimizer)
        bind_lr(self.optimizer, self.lr)
        self.penalty = DecayPenalty(self.model) if self.options.decay_penalty else None
        if self.options.compile:
            self.prepared = torch.compile(self.prepared)
        self.prepared.train()
        self.graph = self._graph()
        self._unread = torch.zeros(5, dtype=sum_dtype(device), device=device)

    def advance(self, step: int) -> None:
        """Prepare this step's batch on the host, which a GPU's earlier steps leave free, and queue `train_step`."""
        accelerator = self.accelerator
        with global_seed(self.seed, "step", step):
            microbatches, total = self._prepare(self.data.batch(step, self.options.batch_size), step)
            if accelerator.process_index:  # or every process would drop out the same entries
                torch.manual_seed(derive_seed(self.seed, "step", step, accelerator.process_index))
            scalars = [learning_rate(step, self.options), ema_weight(step, self.options.average_decay), total]
            tensors = [torch.tensor(scalars, dtype=torch.float32), *(t for pair in microbatches for t in pair)]
            self._unread += (self.graph or self.train_step)([to_device(t, accelerator.device) for t in tensors])

    def train_step(self, tensors: Sequence[Tensor]) -> Tensor:
        """One update, from tensors on the device alone. Returns the `Scorer`'s sums and the gradient's norm.

        The first tensor holds the learning rate, the EMA's weight and the number of scored targets in all processes.
        Inputs and targets of each microbatch follow.
        """
        (lr, weight, total), accelerator = tensors[0], self.accelerator
        microbatches, sums = list(zip(tensors[1::2], tensors[2::2], strict=True)), torch.zeros_like(self._unread[:-1])
        for number, (inputs, targets) in enumerate(microbatches, 1):
            with accelerator.no_sync(self.prepared) if number < len(microbatches) else nullcontext():
                loss, own_sums = self._loss(inputs, targets)
                accelerator.backward(loss * (own_sums[0] * accelerator.num_processes / total).float())  # DDP averages
            sums += own_sums
        norm = accelerator.clip_grad_norm_(self.model.parameters(), self.options.clip_norm or math.inf)
        self.lr.copy_(lr)
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_ema(self.ema_model, self.model, weight)
        return torch.cat([sums, norm.to(sums)[None]])

    def read_metrics(self) -> tuple[MetricSums, float]:
        """The sums, over all processes, of the steps since the last call, and the sum of their gradients' norms."""
        unread, self._unread = self._unread.cpu(), torch.zeros_like(self._unread)
        return MetricSums.read(unread[:-1]).over_processes(self.accelerator), float(unread[-1])

    def _prepare(self, batch: Examples, step: int) -> tuple[list[Examples], int]:
        """This process's microbatches, and the number of scored targets in the whole batch."""
        microbatches = microbatches_for_rank(batch, self.data.task, self.micro_batch_size, self.accelerator)
        self.scorer.check(batch[1])
        # With no examples of its own, a process still owes the others its gradients.
        return microbatches or [(batch[0][:1], batch[1][:0])], count_scored(batch[1])

    def _loss(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A microbatch's mean loss, and its sums."""
        if not len(targets):
            return self.prepared(inputs).sum(), torch.zeros_like(self._unread[:-1])
        loss, sums = self.scorer.score(self.prepared, inputs, targets)
        return loss if self.penalty is None else loss + self.options.decay_penalty * self.penalty(), sums

    def _graph(self) -> GraphedStep | None:
        """DDP and float16's scaler decide things in Python at each step."""
        accelerator = self.accelerator
        is_plain = accelerator.num_processes == 1 and accelerator.scaler is None and self.can_be_captured
        if not (self.options.cuda_graph and is_plain and hardware.is_cuda(accelerator.device)):
            return None
        return GraphedStep(self.train_step, self.model, [self.data.task, *self.model.modules()], Recorder())
