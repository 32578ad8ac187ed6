"""Train hidden matrices with Muon (Jordan et al., 2024), and all other parameters with AdamW.

Muon takes the momentum of a matrix's gradient, and brings all its singular values near 1. Torch's and timm's Muon do
that in bfloat16, which is slow on a CPU that lacks it.
"""

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Jordan et al.'s polynomial
ADAMW_RMS = 0.2  # of a typical update. Matching it lets both share one learning rate (Liu et al., 2025)
NARROWEST = 16  # a thinner matrix, such as a depthwise convolution, is left to AdamW


class Muon(torch.optim.AdamW):
    """An AdamW that updates the parameters in `matrices` by Muon instead."""

    def __init__(self, groups: list[dict[str, Any]], matrices: list[Tensor], **options: Any) -> None:
        super().__init__(groups, **options)
        self.matrices = {id(weight) for weight in matrices}
        self._step_supports_amp_scaling = False  # so that float16's scaler skips a step that overflowed

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if id(weight) in self.matrices and weight.grad is not None:
                    if not (state := self.state[weight]):  # AdamW expects a `step` in every state that it loads
                        state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
                    momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                    update = orthogonalised(weight.grad.lerp(momentum, MOMENTUM).flatten(1))  # Nesterov's form
                    update *= ADAMW_RMS * max(update.shape) ** 0.5
                    weight.sub_(group["lr"] * update.reshape(weight.shape).add(weight, alpha=group["weight_decay"]))
                    weight.grad = None  # so AdamW skips it
        super().step()


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with the same singular vectors, and singular values from about 0.7 to 1.2."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = NEWTON_SCHULZ, matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_matrices(model: nn.Module, decaying: list[Tensor]) -> list[Tensor]:
    """Return the `weight` of each layer that is no embedding and not the head. Implicit filters do not decay."""
    candidates = {
        id(getattr(module, "weight", None))
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding) and name.partition(".")[0] != "head"
    }
    return [w for w in decaying if id(w) in candidates and min(w.flatten(1).shape) >= NARROWEST and not w.is_complex()]
