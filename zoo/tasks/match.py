"""Train an encoder, for `zoo convert`, to give a text the vector that a pretrained model gives it."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from zoo.data.batch import Batch
from zoo.data.codecs.text import ModelText
from zoo.data.splits import Split
from zoo.data.tokens import Tokens
from zoo.models.digest import weights_digest
from zoo.models.heads import MeanPool, mean_over_positions
from zoo.scoring.objectives import Cosine
from zoo.tasks.base import Splits, register_task
from zoo.tasks.corpus import TextTask
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for

OBJECTIVE = Cosine()
SHORTEST, LOOK_AHEAD = 8, 64  # tokens: of an example, and in which to find the start of a sentence
PAIR_SHARE, CLOSED_SHARE = 0.15, 0.6  # of the batches, and of the pieces that get a full stop
HELD_OUT = 256  # examples in each split


@register_task("match")
class Match(TextTask):
    """Match the mean vector of a pretrained encoder, on pieces of a text. `zoo convert` sets it up.

    Args:
        teacher: The pretrained encoder to match, as hf:NAME.
        teacher_digest: The hash that the teacher's weights must have.
        path: Text files, or a folder of them.
        length: The most tokens of a piece. Short pieces are drawn more often.
        encoding: The encoding of the text files, such as cp1252. None is UTF-8, or UTF-16 with a byte-order mark.
        as_text: Read the files as they are, and not as records.
        input: For a table, the column with the text.
    """

    causal = False

    def __init__(
        self,
        *,
        teacher: str,
        teacher_digest: str | None = None,
        path: Path | None = None,
        length: int = 128,
        encoding: str | None = None,
        as_text: bool | None = None,
        input: str | list[str] | None = None,
    ) -> None:
        super().__init__(path=path, length=length, encoding=encoding, as_text=as_text, input=input)
        if length < SHORTEST:
            raise InputError(f"length must be at least {SHORTEST}.")
        self.teacher, self.teacher_digest = teacher, teacher_digest

    def encoder(self, dim: int) -> nn.Module:
        raise InputError(
            "task=match runs only through zoo convert, as in: zoo convert hf:NAME mixer=orchid text=FILE out=RUN"
        )

    def head(self, dim: int) -> nn.Module:
        return MeanPool()

    def stated_objective(self) -> Cosine:
        return OBJECTIVE

    def padded_length(self, batch: Batch) -> int:
        return batch.inputs.shape[1]

    def load(self, seed: int) -> Splits:
        tokens = self.read_tokens(self.seq_len + LOOK_AHEAD)

        def draw(count: int, generator: torch.Generator) -> Batch:
            """Draw as many tokens as `count` of the longest pieces have, in pieces of one length."""
            pieces = self._pieces(tokens["train"], count * self.seq_len, generator, PAIR_SHARE)
            return Batch(pieces, torch.zeros(len(pieces)))  # the step asks the teacher

        held_out = {name: self._held_out(tokens[name], generator_for(seed, name)) for name in ("validation", "test")}
        return {"train": draw} | held_out

    def _pieces(self, tokens: Tokens, most_tokens: int, generator: torch.Generator, pairs: float = 0) -> Tensor:
        """Draw a length, and then pieces that begin a sentence. With the chance `pairs`, each is two texts."""
        place, kind = torch.rand(2, generator=generator).tolist()
        length = round(SHORTEST * (self.seq_len / SHORTEST) ** (place**1.5))
        size, count = self.seq_len + LOOK_AHEAD, max(most_tokens // length, 1)
        windows = tokens.windows(torch.randint(len(tokens) - size + 1, (count,), generator=generator), size)
        starts = torch.isin(windows[:, : LOOK_AHEAD - 1], self._sentence_ends).int().argmax(1, keepdim=True) + 1
        inputs = self.inputs
        assert isinstance(inputs, ModelText)
        template = inputs.template(texts=2 if kind < pairs and length >= 2 * SHORTEST else 1)
        room, texts = length - sum(map(len, template)), len(template) - 1
        parts = windows.gather(1, starts + torch.arange(room)).tensor_split(texts, dim=1)
        if "." in (names := self.tokenizer.names or []):
            for part in parts:
                part[torch.rand(count, generator=generator) < CLOSED_SHARE, -1] = names.index(".")
        marks = [torch.tensor(own, dtype=torch.int64).expand(count, -1) for own in template]
        return torch.cat([marks[0], *(part for pair in zip(parts, marks[1:], strict=True) for part in pair)], dim=1)

    @cached_property
    def _sentence_ends(self) -> Tensor:
        names = self.tokenizer.names or []
        return torch.tensor([token for token, name in enumerate(names) if name in (".", "?", "!")], dtype=torch.int64)

    def _held_out(self, tokens: Tokens, generator: torch.Generator) -> Split:
        pieces = [self._pieces(tokens, 1, generator)[0] for _ in range(HELD_OUT)]
        lengths, vectors = torch.tensor([len(piece) for piece in pieces]), dict[int, Tensor]()

        def get(rows: Tensor) -> Batch:
            inputs = nn.utils.rnn.pad_sequence([pieces[row] for row in rows], batch_first=True)
            mask = torch.arange(inputs.shape[1]) < lengths[rows, None]
            if not vectors.keys() >= set(rows.tolist()):
                with torch.no_grad():
                    vectors.update(
                        zip(rows.tolist(), mean_over_positions(self._teacher(inputs, mask), mask), strict=True)
                    )
            return Batch(inputs, torch.stack([vectors[row] for row in rows.tolist()]), mask)

        return Split(HELD_OUT, get, lengths)

    @cached_property
    def _teacher(self) -> nn.Module:
        from zoo.pretrained.backbone import TransformerBackbone
        from zoo.pretrained.transformer import read_transformer

        transformer = read_transformer(self.teacher)
        teacher = TransformerBackbone(transformer.model, transformer.record).eval()
        if self.teacher_digest not in (None, weights_digest(teacher)):
            raise InputError(f"{self.teacher} has changed since it was converted, so the two cannot be compared.")
        return teacher
