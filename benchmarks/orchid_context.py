"""Recall whose question is in another sequence, so that only Orchid's `context=` can bring it in.

The input holds key-value pairs. The context has any length, and holds the key that is asked for among blanks.
The control gets the context of another example.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from benchmarks.common import machine
from zoo.tasks.recall import Recall

DIM, BATCH, LONGEST_CONTEXT = 64, 32, 24
CONTEXT_LENGTHS = (6, 15, LONGEST_CONTEXT)
TASK = Recall(vocab=20, length=64)
BLANK = TASK.vocab - 1


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(TASK.vocab, DIM), nn.Linear(DIM, TASK.vocab)
        options = {"dim": DIM, "seq_len": TASK.seq_len, "filter_decay": (0.0, 1.0)}
        self.cross, self.norm = zoo.create_mixer("orchid", **options), nn.LayerNorm(DIM)
        self.after = zoo.Backbone({"name": "orchid", **options}, dim=DIM, depth=1)

    def forward(self, tokens: Tensor, context: Tensor, context_mask: Tensor) -> Tensor:
        x = self.embedding(tokens)
        x = x + self.cross(self.norm(x), context=self.embedding(context), context_mask=context_mask)
        return self.head(self.after(x).mean(1))


def examples(count: int, generator: torch.Generator, *, control: bool) -> tuple[tuple[Tensor, ...], Tensor]:
    tokens, answers = TASK.sample(count, generator)
    lengths = torch.tensor(CONTEXT_LENGTHS)[torch.randint(len(CONTEXT_LENGTHS), (count, 1), generator=generator)]
    places = (torch.rand(count, 1, generator=generator) * lengths).long()
    questions = tokens[:, -1:].roll(int(control), 0)
    context = torch.full((count, LONGEST_CONTEXT), BLANK).scatter(1, places, questions)
    return (tokens[:, :-2], context, torch.arange(LONGEST_CONTEXT) < lengths), answers


def accuracy_after(steps: int, seed: int, *, control: bool) -> float:
    torch.manual_seed(seed)
    model, generator = Reader(), torch.Generator().manual_seed(seed)
    test_inputs, test_answers = examples(2000, generator, control=control)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, pct_start=0.1)
    for _ in range(steps):
        inputs, answers = examples(BATCH, generator, control=control)
        F.cross_entropy(model(*inputs), answers).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return int((model(*test_inputs).argmax(-1) == test_answers).sum()) / len(test_answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    found = {"guessing": TASK.guessing(*TASK.sample(20_000, torch.Generator().manual_seed(0)))}
    for name, control in (("context", False), ("control", True)):
        found[name] = [accuracy_after(arguments.steps, seed, control=control) for seed in arguments.seeds]
        print(found, flush=True)
    if arguments.out:
        report = {"format": 1, **machine(), "steps": arguments.steps, "seeds": arguments.seeds, **found}
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
