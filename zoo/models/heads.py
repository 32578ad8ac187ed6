"""From sequences, (B, L, D), to one row of scores per sample."""

from torch import Tensor, nn


class MeanHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean(1))


class LastHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, -1])
