"""Recall whose question and pairs are in two sequences, so that neither is enough alone.

The question is a key among blanks. Either sequence can be the context, whose length varies, and is tested at lengths
that training never had. Orchid's `context=` stands beside cross-attention, the context's mean or maximum added to the
input, and a control in which Orchid always gets the context of another example.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from benchmarks.studies.harness import Row, Study, grouped
from benchmarks.studies.inference import mean_of
from zoo.tasks.synthetic.recall import Recall
from zoo.utils.profiling import hardware

DIM, BATCH, VOCAB, INPUT_LENGTH, TEST_EXAMPLES = 64, 32, 20, 32, 2000
BLANK = VOCAB - 1
TRAINED_LENGTHS, TESTED_LENGTHS = (16, 32, 64), (48, 128)
CONTEXTS = ("question", "pairs")
POOLS = {"mean": torch.mean, "maximum": torch.amax}
READERS = ("orchid", "cross-attention", *POOLS, "control")
SCALES = {"smoke": {"steps": 2, "seeds": (0,)}, "cpu": {"steps": 3000, "seeds": (0, 1, 2)}}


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
        elif self.reader in POOLS:
            read = self.orchid(x + POOLS[self.reader](context, dim=1, keepdim=True))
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


def case(context: str, reader: str, steps: int, seed: int) -> Row:
    scores = accuracies(context, reader, steps, seed)
    return {"context": context, "reader": reader, "seed": seed, "accuracies": scores, "hardware": hardware("cpu")}


def findings(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        f"the {context} as a context of {length}": {
            reader: mean_of([row["accuracies"][n] for row in runs]) for reader, runs in grouped(group, "reader").items()
        }
        | {"guessing": guessing(context, length)}
        for context, group in grouped(rows, "context").items()
        for n, length in enumerate(TESTED_LENGTHS)
    }


def main() -> None:
    study = Study("orchid-context", __doc__, SCALES)
    cases = {
        f"{context}-{reader}-{seed}": partial(case, context, reader, study.size["steps"], seed)
        for seed, context, reader in product(study.size["seeds"], CONTEXTS, READERS)
    }
    study.conclude(findings(study.collect(cases)))


if __name__ == "__main__":
    main()
