"""Generate examples of compression (MAD; Poli et al., arXiv 2403.17844).

    inputs    c a b a |
    targets   c a b a |

The head sees only the last position, so all the tokens must pass through that one vector.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models.heads import RebuildingHead
from zoo.scoring.objectives import IGNORE_INDEX
from zoo.tasks.base import Examples, register_task
from zoo.tasks.synthetic.base import SyntheticTask, most_frequent_share
from zoo.utils.errors import InputError


@register_task("compression")
class Compression(SyntheticTask):
    """Rebuild every token from the output at the last position. Needs no download.

    Args:
        vocab: The content tokens and a marker.
        length: The tokens of an example, with the marker.
        score_marker: Whether the marker is a target too, as in MAD.
        **sizes: The sizes of the splits, as for `SyntheticTask`.
    """

    def __init__(self, *, vocab: int = 16, length: int = 32, score_marker: bool = True, **sizes: Any) -> None:
        if vocab < 3:
            raise InputError(f"vocab must be at least 3 (two tokens and a marker), not {vocab}.")
        if length < 2:
            raise InputError(f"length must be at least 2 (a token and the marker), not {length}.")
        super().__init__(vocab=vocab, seq_len=length, **sizes)
        self.score_marker = score_marker

    def sample(self, count: int, generator: torch.Generator) -> Examples:
        marker = self.vocab - 1
        content = torch.randint(marker, (count, self.seq_len - 1), generator=generator)
        last_target = marker if self.score_marker else IGNORE_INDEX
        return F.pad(content, (0, 1), value=marker), F.pad(content, (0, 1), value=last_target)

    def head(self, dim: int) -> nn.Module:
        return RebuildingHead(dim, self.vocab)

    def guessing(self, inputs: Tensor, targets: Tensor) -> float:
        """Return the accuracy of guessing each row's most frequent token, and the marker at the last position."""
        share = most_frequent_share(targets[:, :-1])
        return share + (1 - share) / self.seq_len if self.score_marker else share
