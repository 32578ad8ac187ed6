"""Turn sequences, (B, L, D), into outputs. A mask is (B, L), and True on real tokens."""

import torch
from torch import Tensor, nn

from zoo.ops.precision import working_dtype


def mean_over_positions(x: Tensor, mask: Tensor | None) -> Tensor:
    """Average the real positions. The sum is in at least float32, since a long one overflows float16."""
    dtype = working_dtype(x)
    if mask is None:
        return x.mean(1, dtype=dtype).to(x.dtype)
    total = x.where(mask[..., None], 0).sum(1, dtype=dtype)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)


class MeanPool(nn.Module):
    """Average the real positions of each sequence."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return mean_over_positions(x, mask)


class MeanHead(nn.Linear):
    """Apply a linear layer to the mean over real positions."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return super().forward(mean_over_positions(x, mask))


class LastHead(nn.Linear):
    """Apply a linear layer to the last real position."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(x[:, -1])
        return super().forward(x[torch.arange(len(x), device=x.device), mask.cumsum(1).argmax(1)])


class RebuildingHead(nn.Module):
    """Predict logits for every position, from the last position's output and a fixed code of the position."""

    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        hidden = 2 * dim
        self.mlp = nn.Sequential(
            nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        _, length, dim = x.shape
        channels = torch.arange(dim, device=x.device)
        rates = (torch.pi / 2) * float(length) ** -(channels // 2 * 2 / dim)  # periods from 4 to 4 L
        code = torch.sin(torch.arange(length, device=x.device)[:, None] * rates + channels % 2 * torch.pi / 2)
        return self.mlp(x[:, -1:] + code.to(x.dtype))
