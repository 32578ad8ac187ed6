"""y = x"""

from torch import Tensor

from ess import Realization, operators
from zoo.mixers.base import StructuredMixer
from zoo.mixers.registry import register_mixer


@register_mixer("identity")
class Identity(StructuredMixer):
    """Mixes nothing: the floor that the others are measured against."""

    def _featurize(self, x: Tensor, mask: Tensor | None, start: int = 0) -> Realization:
        values = x[:, None]  # (B, 1, L, D)
        return Realization({"main": (operators.Identity(values, mask=mask), values)}, lambda mixed: mixed["main"][:, 0])
