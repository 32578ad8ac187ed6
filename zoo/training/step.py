"""Take one training step of a model, its optimizer and its EMA. Several processes share each batch."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import Tensor

from zoo.data.batch import Batch, to_device
from zoo.data.loader import TrainingBatches
from zoo.data.splits import Split
from zoo.mixers.penalty import DecayPenalty
from zoo.ops.dispatch import hardware
from zoo.runs.run import Run
from zoo.scoring.objectives import MetricSums, Objective
from zoo.training.cuda_graph import GraphedStep, Recorder, pad_to_few_lengths
from zoo.training.ema import Ema, ema_weight
from zoo.training.evaluate import read_sums, sum_dtype, sums_of
from zoo.training.optimizer import bind_lr, build_optimizer, learning_rate
from zoo.utils.errors import InputError
from zoo.utils.seeding import seed_globals


class Stepper:
    """A Stepper takes training steps. `advance` queues one without waiting for the device; `read_metrics` waits.

    A subclass that minimises something else gives its own `objective`, whose sums its `_loss` returns.
    """

    can_be_captured = True

    def __init__(self, run: Run, micro_batch_size: int, objective: Objective | None = None) -> None:
        self.run, self.micro_batch_size, self.objective = run, micro_batch_size, objective or run.objective
        self.options, accelerator, device = run.config.trainer, run.accelerator, run.device
        share = (self.options.batch_size, accelerator.process_index, accelerator.num_processes)
        self.batches = TrainingBatches(run.splits["train"], run.task.augment, run.config.batch_seed, *share)
        self.model = run.initial_model().to(device)
        self.ema_model = accelerator.prepare_model(run.initial_model().to(device), evaluation_mode=True)
        optimizer, self.lr_scales = build_optimizer(self.model, self.options, self.lr_scale)
        self.lr = self.options.lr * self.lr_scales  # for each of the optimizer's groups
        self.prepared, self.optimizer = accelerator.prepare(self.model, optimizer)
        bind_lr(self.optimizer, self.lr)
        self.parameters, self.ema = list(self.model.parameters()), Ema(self.ema_model, self.model)
        self.penalty = DecayPenalty(self.model) if self.options.decay_penalty else None
        if (launcher := TorchDynamoPlugin()).backend != DynamoBackend.NO:  # accelerate launch --dynamo_backend
            self.prepared = torch.compile(self.prepared, **launcher.to_kwargs())
        elif self.options.compile:
            self.prepared = torch.compile(self.prepared)
        self.prepared.train()
        self.graph = self._graph()
        train = run.splits["train"]  # `longest` is in tokens, and None unless the examples differ in length
        self.longest = int(train.lengths.max()) if isinstance(train, Split) and train.lengths is not None else None
        self._unread = torch.zeros(len(self.objective.sum_names) + 1, dtype=sum_dtype(device), device=device)

    def lr_scale(self, name: str, weight: Tensor) -> float:
        """Return a parameter's learning rate as a multiple of `trainer.lr`."""
        return self.options.head_lr / self.options.lr if self.options.head_lr and name.startswith("head.") else 1

    def advance(self, step: int, batch: Batch) -> None:
        """Check this process's share of a batch on the host, and queue `train_step`. It seeds the global generators."""
        run, rank = self.run, self.run.accelerator.process_index
        run.objective.check(batch.targets, run.output.shape[-1])
        if self.graph is not None and self.longest is not None:
            batch = pad_to_few_lengths(
                batch, run.task.padded_length(batch), self.longest, has_tags=run.objective.is_by_position
            )
        size = max(self.micro_batch_size * run.task.seq_len // run.task.padded_length(batch), 1)
        microbatches = [part for part in batch.split(size) if self.objective.count(part.targets)]
        if not microbatches:
            if run.accelerator.num_processes == 1:
                raise InputError(f"{type(run.task).__name__} gave a batch in which no target is scored.")
            microbatches = [batch.select(slice(1))._replace(targets=batch.targets[:0])]
        seed_globals(run.config.seed, "step", step, *([rank] if rank else []))  # processes must not drop out alike
        rates = torch.tensor([learning_rate(step, self.options), ema_weight(step, self.options.average_decay)])
        train_step = self.graph or self.train_step
        self._unread += train_step(to_device(rates, run.device), [part.to(run.device) for part in microbatches])

    def train_step(self, rates: Tensor, microbatches: Sequence[Batch]) -> Tensor:
        """Make one update, from tensors on the device alone. Return the objective's sums and the gradient's norm.

        `rates` holds the learning rate and the EMA's weight.
        """
        accelerator, sums = self.run.accelerator, torch.zeros_like(self._unread[:-1])
        scored = torch.stack([self.objective.count(batch.targets) for batch in microbatches]).sum()
        if accelerator.num_processes > 1:
            scored = accelerator.reduce(scored, "sum") / accelerator.num_processes  # DDP averages the gradients
        for number, batch in enumerate(microbatches, 1):
            with accelerator.no_sync(self.prepared) if number < len(microbatches) else nullcontext():
                loss, own_sums = self._loss(batch)
                accelerator.backward(loss * (own_sums[0] / scored).float())
            sums += own_sums
        norm = accelerator.clip_grad_norm_(self.parameters, self.options.clip_norm or math.inf)
        torch.mul(rates[0], self.lr_scales, out=self.lr)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ema.update(rates[1])
        return torch.cat([sums, norm.to(sums)[None]])

    def read_metrics(self) -> tuple[MetricSums, float]:
        """Return the metric sums over all processes since the last call, and the sum of those steps' gradient norms."""
        unread, self._unread = self._unread.cpu(), torch.zeros_like(self._unread)
        return read_sums(unread[:-1], self.objective, self.run), float(unread[-1])

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a microbatch's mean loss, and the objective's sums."""
        if not len(batch.targets):  # this process has nothing to score, but must take part in the all-reduce
            return self.prepared(batch.inputs, batch.mask).sum(), torch.zeros_like(self._unread[:-1])
        loss, sums = sums_of(self.prepared(batch.inputs, batch.mask), self.run, batch)
        if self.penalty is not None:
            loss = loss + self.options.decay_penalty * self.penalty()
        return loss, sums

    def _graph(self) -> GraphedStep | None:
        """Return the step as a CUDA graph, or None if that is turned off or impossible.

        DDP and float16's scaler rule a graph out, since they decide things in Python at each step.
        """
        accelerator = self.run.accelerator
        is_plain = accelerator.num_processes == 1 and accelerator.scaler is None and self.can_be_captured
        if not (self.options.cuda_graph and is_plain and hardware.is_cuda(accelerator.device)):
            return None
        return GraphedStep(self.train_step, [self.run.task, *self.model.modules()], Recorder())
