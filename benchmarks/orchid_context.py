"""Recall whose question and pairs are in two sequences, so that neither is enough alone.

The question is a key among blanks. Either sequence can be the context, whose length varies, and is tested at lengths
that training never had. Orchid's `context=` stands beside cross-attention, the context's mean, and a control in which
Orchid gets the context of another example.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from benchmarks.common import machine
from zoo.memory import keep_freed_memory
from zoo.tasks.recall import Recall

DIM, BATCH, VOCAB, INPUT_LENGTH, TEST_EXAMPLES = 64, 32, 20, 32, 2000
BLANK = VOCAB - 1
TRAINED_LENGTHS, TESTED_LENGTHS = (16, 32, 64), (48, 128)
CONTEXTS = ("question", "pairs")
READERS = ("orchid", "cross-attention", "mean", "control")


class Model(nn.Module):
    """A layer that reads the context, and then a block of Orchid."""

    def __init__(self, reader: str) -> None:
        super().__init__()
        self.reader, self.embedding, self.head = reader, nn.Embedding(VOCAB, DIM), nn.Linear(DIM, VOCAB)
        self.pairing = nn.Conv1d(DIM, DIM, 3, padding=1, groups=DIM)  # lets a value know its key
        options = {"dim": DIM, "seq_len": INPUT_LENGTH, "filter_decay": (0.0, 1.0)}
        self.orchid, self.attention = zoo.create_mixer("orchid", **options), nn.MultiheadAttention(DIM, 4)
        self.after = zoo.Backbone({"name": "orchid", **options}, dim=DIM, depth=1)

    def forward(self, *sequences: Tensor) -> Tensor:
        x, context = (self.pairing(self.embedding(tokens).mT).mT for tokens in sequences)
        if self.reader == "cross-attention":
            query, memory = x.transpose(0, 1), context.transpose(0, 1)
            read = self.attention(query, memory, memory, need_weights=False)[0].transpose(0, 1)
        elif self.reader == "mean":
            read = self.orchid(x + context.mean(1, keepdim=True))
        else:
            read = self.orchid(x, context=context.roll(int(self.reader == "control"), 0))
        return self.head(self.after(x + read).mean(1))


def examples(count: int, context: str, length: int, generator: torch.Generator) -> tuple[list[Tensor], Tensor]:
    """The input and a context of this length, and the answers."""
    pairs_length, question_length = (length, INPUT_LENGTH) if context == "pairs" else (INPUT_LENGTH, length)
    tokens, answers = Recall(vocab=VOCAB, length=pairs_length).sample(count, generator)
    places = torch.randint(question_length, (count, 1), generator=generator)
    pairs, question = tokens[:, :-2], torch.full((count, question_length), BLANK).scatter(1, places, tokens[:, -1:])
    return [question, pairs] if context == "pairs" else [pairs, question], answers


def accuracies(context: str, reader: str, steps: int, seed: int) -> list[float]:
    """At each tested length."""
    torch.manual_seed(seed)
    model, generator = Model(reader), torch.Generator().manual_seed(seed)
    tests = [examples(TEST_EXAMPLES, context, length, generator) for length in TESTED_LENGTHS]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, pct_start=0.1)
    for step in range(steps):
        inputs, answers = examples(BATCH, context, TRAINED_LENGTHS[step % len(TRAINED_LENGTHS)], generator)
        F.cross_entropy(model(*inputs), answers).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return [int((model(*inputs).argmax(-1) == answers).sum()) / len(answers) for inputs, answers in tests]


def guessing(context: str, length: int) -> float:
    """The most frequent value, which needs the pairs and not the question."""
    task = Recall(vocab=VOCAB, length=length if context == "pairs" else INPUT_LENGTH)
    return task.guessing(*task.sample(20_000, torch.Generator().manual_seed(0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    keep_freed_memory()
    rows = []
    for context, reader in product(CONTEXTS, READERS):
        by_seed = [accuracies(context, reader, arguments.steps, seed) for seed in arguments.seeds]
        for length, scores in zip(TESTED_LENGTHS, zip(*by_seed, strict=True), strict=True):
            rows.append({"context": context, "reader": reader, "length": length, "accuracies": scores})
            rows[-1]["guessing"] = guessing(context, length)
            print(f"{context} of {length} as the context, {reader}: {mean(scores):.1%}", flush=True)
    if arguments.out:
        report = {"format": 1, **machine(), "steps": arguments.steps, "seeds": arguments.seeds, "rows": rows}
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
