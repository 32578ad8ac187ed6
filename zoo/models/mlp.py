"""Provide the MLPs that mix channels in a block."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.mixers.layers.fast_call import fast_call
from zoo.ops.activation.api import activate
from zoo.utils.errors import check_choice, check_divides, check_positive

MLPKind = Literal["dense", "gated", "block_diagonal", "gated_block_diagonal", "none"]
Activation = Literal["gelu", "gelu_tanh"]


class MLP(nn.Module):
    """Compute `down(GELU(up(x)))`, or `down(GELU(a) ⊙ b)` with `a, b = up(x)` when gated."""

    def __init__(self, dim: int, kind: MLPKind, ratio: float, blocks: int, activation: Activation = "gelu") -> None:
        super().__init__()
        check_choice("mlp", kind, MLPKind)
        check_choice("mlp_activation", activation, Activation)
        check_positive(mlp_ratio=ratio, mlp_blocks=blocks)
        self.activation = activation
        self.gated = kind.startswith("gated")
        self.blocks = blocks if kind.endswith("block_diagonal") else 1
        check_divides("mlp_blocks", self.blocks, "dim", dim)
        hidden = self.blocks * max(1, round(dim * ratio / self.blocks))
        linear = nn.Linear if self.blocks == 1 else partial(BlockDiagonal, blocks=self.blocks)
        self.up = linear(dim, 2 * hidden if self.gated else hidden)
        self.down = linear(hidden, dim)

    def forward(self, x: Tensor, backend: str = "auto") -> Tensor:
        hidden = fast_call(self.up, x, backend)
        if not self.gated:
            return fast_call(self.down, self._gelu(hidden, backend), backend)
        gate, value = hidden.unflatten(-1, (self.blocks, 2, -1)).unbind(-2)  # each block gates itself
        return fast_call(self.down, (self._gelu(gate, backend) * value).flatten(-2), backend)

    def _gelu(self, x: Tensor, backend: str) -> Tensor:
        return F.gelu(x, approximate="tanh") if self.activation == "gelu_tanh" else activate(x, "gelu", backend)


class BlockDiagonal(nn.Module):
    """This linear layer mixes channels only within each block, as in M2."""

    def __init__(self, in_features: int, out_features: int, *, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, out_features // blocks, in_features // blocks))
        self.bias = nn.Parameter(torch.empty(out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5  # as nn.Linear would start each block
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.einsum("...bi,boi->...bo", x.unflatten(-1, (len(self.weight), -1)), self.weight)
        return y.flatten(-2) + self.bias
