"""The model, its optimizer and its average, and one step of them. Several processes share each batch."""

import math
from contextlib import nullcontext

import torch
from accelerate import Accelerator

from zoo.mixers.penalty import DecayPenalty
from zoo.seeds import derive_seed, global_seed
from zoo.training.averaging import update_average
from zoo.training.batches import Data
from zoo.training.config import RunConfig
from zoo.training.model import build_backbone, build_model
from zoo.training.optimizer import build_optimizer, learning_rate
from zoo.training.scoring import Tally, count_scored, own_passes, score


def check_decay_penalty(config: RunConfig) -> None:
    """Refuse mixers without a learned decay before a run has a folder."""
    if config.trainer.decay_penalty:
        backbone = build_backbone(config.mixers, config.model)
        with DecayPenalty(backbone) as penalty:
            backbone(torch.zeros(1, config.mixers[0]["seq_len"], backbone.dim))
            penalty()


class Stepper:
    def __init__(self, config: RunConfig, data: Data, accelerator: Accelerator, at_once: int) -> None:
        self.seed, self.options, self.data = config.seed, config.trainer, data
        self.accelerator, self.at_once = accelerator, at_once
        self.model, average = (build_model(config, data.task).to(accelerator.device) for _ in range(2))
        self.average = accelerator.prepare_model(average, evaluation_mode=True)
        self.prepared, self.optimizer = accelerator.prepare(self.model, build_optimizer(self.model, self.options))
        self.penalty = DecayPenalty(self.model) if self.options.decay_penalty else None
        if self.options.compile:
            self.prepared = torch.compile(self.prepared)

    def take(self, step: int) -> tuple[Tally, float]:
        """Returns the batch's tally and the gradient's norm, which are the same in every process."""
        tally, options = self._accumulate(step), self.options
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), options.clip_norm or math.inf)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(step, options)
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_average(self.average, self.model, step, options.average_decay)
        return tally.over_processes(self.accelerator), float(norm)

    def _accumulate(self, step: int) -> Tally:
        accelerator, tally = self.accelerator, Tally()
        with global_seed(self.seed, "step", step):
            batch = self.data.batch(step, self.options.batch_size)
            passes, total = own_passes(batch, self.data.task, self.at_once, accelerator), count_scored(batch[1])
            if accelerator.process_index:  # or every process would drop out the same entries
                torch.manual_seed(derive_seed(self.seed, "step", step, accelerator.process_index))
            self.prepared.train()
            for number, examples in enumerate(passes, 1):
                with accelerator.no_sync(self.prepared) if number < len(passes) else nullcontext():
                    loss, part = score(self.prepared, self.data.task, examples, accelerator.device)
                    if self.penalty is not None:
                        loss = loss + self.options.decay_penalty * self.penalty()
                    accelerator.backward(loss * (part.scored * accelerator.num_processes / total))  # DDP averages
                tally.add(part)
            if not passes:  # the other processes still wait for this one's gradients
                accelerator.backward(0 * self.prepared(batch[0][:1].to(accelerator.device)).sum())
        return tally
