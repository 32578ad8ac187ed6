"""Running a model with the state of each recurrence cut down to a rank.

With `Z_t` the map from the inputs so far to the state, and `U_t` its top left singular vectors:

    y_t = c_t · (A_t s_{t−1} + b_t u_t)
    s_t = U_t U_tᵀ (A_t s_{t−1} + b_t u_t)

So only that many numbers per channel cross any cut. `Z_t` is that of the whole recurrence.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ess.auditing.capture import realizing_layers
from ess.errors import AuditError
from ess.metrics import as_operator
from ess.operators import Recurrence


@contextmanager
def truncated(model: nn.Module, rank: int) -> Iterator[None]:
    """Within the block, each layer whose `realize` gives a `Recurrence` keeps `rank` directions of its state.

    It is for evaluation: no gradient passes through a truncated state. Other layers run as usual.
    """
    if not isinstance(rank, Integral) or rank < 0:
        raise AuditError(f"rank must be a whole number from 0 up, not {rank!r}.")
    layers, has_met_one = realizing_layers(model), False

    def replace_output(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        nonlocal has_met_one
        realization = layer.realize(*args, **kwargs)
        if not any(isinstance(op, Recurrence) for op, _ in realization.branches.values()):
            return output
        has_met_one = True
        return realization.readout(
            {name: _apply(op, values, rank) for name, (op, values) in realization.branches.items()}
        )

    def check(*_: object) -> None:
        if not has_met_one:
            kinds = ", ".join(sorted({type(layer).__name__ for layer in layers.values()})) or type(model).__name__
            raise AuditError(f"Truncation needs a recurrence, such as GLA or Mamba. {kinds} is not computed by one.")

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(replace_output, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(check))
        yield


def _apply(op: Any, values: Tensor, rank: int) -> Tensor:
    if not isinstance(op, Recurrence):
        return as_operator(op).dense() @ values
    op = op.precise()
    u = values.detach().to(op.device).double()
    u = u if op.mask is None else torch.where(op.mask[:, None, :, None], u, 0)
    query, key, log_decay = torch.broadcast_tensors(*op.factors())
    decay = log_decay.exp()
    y = (query * key).sum(-1, keepdim=True) * u + _from_the_past(query, key, decay, u, rank)
    if not op.causal:
        y = y + _from_the_past(query.flip(2), key.flip(2), decay.flip(2), u.flip(2), rank).flip(2)
    return (y if op.skip is None else y + op.skip[..., None, None] * u).to(values)


def _from_the_past(query: Tensor, key: Tensor, decay: Tensor, u: Tensor, rank: int) -> Tensor:
    """`u` and the result are (B, G, L, P); the others are (B or 1, G or 1, L, N)."""
    size = key.shape[-1]
    state = u.new_zeros(*u.shape[:2], size, u.shape[-1])
    gram = key.new_zeros(*key.shape[:2], size, size)  # Z Zᵀ
    outputs = []
    for c, b, a, u_t in zip(*(t[..., None].unbind(2) for t in (query, key, decay, u)), strict=True):
        state = a * state
        outputs.append(c.mT @ state)
        gram = a * gram * a.mT + b * b.mT
        kept = torch.linalg.eigh(gram).eigenvectors[..., max(size - rank, 0) :]  # they come smallest first
        state = kept @ (kept.mT @ (state + b * u_t.mT))
    return torch.cat(outputs, dim=2)
