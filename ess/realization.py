"""Define the Realization, which a layer's `realize` method returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from ess.operators import Operator


@dataclass(eq=False)
class Realization:
    """A Realization describes a layer's work on one input, as `readout({name: operator.dense() @ values})`.

    Args:
        branches: For each name, an operator, (B, G, L, L), and its values, (B, G, L, P).
        readout: A function that maps the mixed values, by name, to the layer's output.
    """

    branches: Mapping[str, tuple[Operator, Tensor]]
    readout: Callable[[Mapping[str, Tensor]], Tensor]
