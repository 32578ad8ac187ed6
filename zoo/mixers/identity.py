"""Implement the mixer that mixes nothing: `y = x`."""

from torch import Tensor

from ess import Realization, operators
from zoo.mixers.base import SEQ_LEN, StructuredMixer
from zoo.mixers.decoding.state import Chunk
from zoo.mixers.registry import register_mixer


@register_mixer("identity")
class Identity(StructuredMixer):
    """Mixes nothing: the floor that the others are measured against.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
    """

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True) -> None:
        super().__init__(dim, seq_len, causal)

    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        values = x[:, None]  # (B, 1, L, D)
        return Realization({"main": (operators.Identity(values, mask=mask), values)}, lambda mixed: mixed["main"][:, 0])
