"""Read DNA on both strands, so that a sequence and its reverse complement get the same prediction."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from zoo.ops.precision import upcast

Compute = Callable[[Tensor, Tensor | None], Tensor]  # from tokens and their mask to (B, width) or (B, L, width)


class BothStrands(nn.Module):
    """Average a model's outputs over the two strands. In training, each example takes one of them at random.

    That is the post-hoc conjoining of Zhou, Shrikumar and Kundaje (2022), which trains at the cost of one strand.

    Args:
        complement: The token of each token's complement, or -1 for one that is no base and stays in its place.
        mirrored: For outputs by position, the number of each class as the other strand has it.
    """

    complement: Tensor
    mirrored: Tensor

    def __init__(self, complement: Sequence[int], mirrored: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("complement", torch.tensor(complement), persistent=False)
        self.register_buffer("mirrored", torch.tensor(mirrored, dtype=torch.int64), persistent=False)

    def forward(self, compute: Compute, tokens: Tensor, mask: Tensor | None) -> Tensor:
        is_base = self.complement[tokens] >= 0 if mask is None else (self.complement[tokens] >= 0) & mask
        places, length = torch.arange(tokens.shape[1], device=tokens.device), tokens.shape[1]
        ends = places.where(is_base, length).amin(1, keepdim=True) + places.where(is_base, 0).amax(1, keepdim=True)
        opposite = (ends - places).where(is_base, places)  # (B, L)
        other = self.complement[tokens.gather(1, opposite)].where(is_base, tokens)

        def turned_back(outputs: Tensor) -> Tensor:
            if outputs.ndim < 3:
                return outputs
            return outputs.gather(1, opposite[..., None].expand_as(outputs))[..., self.mirrored]

        if not self.training:  # two calls of one shape, so that both orders round alike
            return (upcast(compute(tokens, mask)) + upcast(turned_back(compute(other, mask)))) / 2
        is_turned = torch.rand(len(tokens), 1, device=tokens.device) < 0.5
        outputs = compute(other.where(is_turned, tokens), mask)
        return outputs if outputs.ndim < 3 else turned_back(outputs).where(is_turned[..., None], outputs)
