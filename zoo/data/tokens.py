"""Store a split's text as one long, memory-mapped sequence of tokens."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from zoo.data.cache import Store, StoredRow
from zoo.data.codecs.tokenizers import Bytes, Subwords
from zoo.data.text import PlainText, RecordText

HASH_SIZE = 2**22


class Tokens:
    """Tokens holds the tokens of one split. A row of the store holds those of one chunk of the text."""

    def __init__(self, text: PlainText | RecordText, split: str, tokenizer: Bytes | Subwords) -> None:
        self.vocab = len(tokenizer.names or range(256))
        self.dtype = np.min_scalar_type(self.vocab - 1)

        def rows() -> Iterator[StoredRow]:
            yield {"values": b"", "end": 0}
            end = 0
            for chunk in text.chunks(split):
                tokens = tokenizer.encode(chunk).astype(self.dtype, copy=False)
                end += len(tokens)
                yield {"values": tokens.tobytes(), "end": end}

        self.store = Store(text.files, (text.key(split), tokenizer.key), rows)
        self.ends = self.store.numbers("end")

    def __len__(self) -> int:
        return int(self.ends[-1])

    def windows(self, starts: Tensor, size: int) -> Tensor:
        """Return the `size` tokens from each start on, as (len(starts), size) int64."""
        return torch.from_numpy(np.stack([self._between(start, start + size) for start in starts.tolist()])).long()

    def count_bigrams(self, bigrams: Tensor, enough: int) -> Tensor:
        """Count how often each bigram occurs. A count may stop growing once it reaches `enough`.

        `bigrams` must be sorted, and each is coded as first · vocab + second.
        """
        codes, counts = bigrams.numpy(), np.zeros(len(bigrams), np.int64)
        for start, stop in pairwise(np.unique(self.ends).tolist()):
            if not len(wanted := codes[counts < enough]):
                break
            tokens = self._between(start, min(stop + 1, len(self))).astype(np.int64)
            seen = tokens[:-1] * self.vocab + tokens[1:]
            may_be_wanted = np.zeros(HASH_SIZE, bool)
            may_be_wanted[wanted % HASH_SIZE] = True
            seen = seen[may_be_wanted[seen % HASH_SIZE]]
            counts += np.bincount(np.searchsorted(codes, seen[np.isin(seen, wanted)]), minlength=len(codes))
        return torch.from_numpy(counts)

    def _between(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self.ends, [start + 1, stop]).tolist()
        parts = []
        for row in range(first, max(first, last) + 1):
            offset = self.ends[row - 1]
            parts.append(self.store.array(row, self.dtype)[max(start - offset, 0) : stop - offset])
        return np.concatenate(parts)
