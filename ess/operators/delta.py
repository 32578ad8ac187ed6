"""Describe the gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464) as an operator."""

import torch
from torch import Tensor

from ess.operators.state_space import StateSpace, System
from ess.operators.transitions import Householder


class DeltaRule(StateSpace):
    """A DeltaRule is the recurrence of the gated delta rule.

    It computes `s_t = (I − β_t key_t key_tᵀ) (exp(log_decay_t) ⊙ s_{t−1}) + β_t key_t u_t` and `y_t = query_t · s_t`.

    `beta` is (B, G, L), and the others broadcast to (B, G, L, N). A masked position only decays the state.
    """

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        beta: Tensor,
        log_decay: Tensor,
        *,
        causal: bool = True,
        mask: Tensor | None = None,
    ) -> None:
        self.query, self.key, self.beta, self.log_decay = query, key, beta, log_decay
        self._set_up(
            {"query": query, "key": key, "beta": beta.unsqueeze(-1), "log_decay": log_decay}, None, causal, mask
        )

    def system(self) -> System:
        beta = self.beta if self.mask is None else torch.where(self.mask[:, None], self.beta, 0)
        key, beta = self._at_real(self.key), beta.expand(-1, -1, self.length)[..., None]
        return System(self._at_real(self.query), beta * key, Householder(key, beta, self._decays(self.log_decay)))
