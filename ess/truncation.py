"""Run a model with the state of each recurrence cut down to a given rank.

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
from ess.operators import Operator, StateSpace
from ess.operators.state_space import System


@contextmanager
def truncated(model: nn.Module, rank: int) -> Iterator[None]:
    """Within the block, each layer whose `realize` gives a recurrence keeps `rank` directions of its state.

    It is for evaluation: no gradient passes through a truncated state. Other layers run as usual.
    """
    if not isinstance(rank, Integral) or rank < 0:
        raise AuditError(f"rank must be a whole number from 0 up, not {rank!r}.")
    layers, has_met_one = realizing_layers(model), False

    def replace_output(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        nonlocal has_met_one
        realization = layer.realize(*args, **kwargs)
        branches = {name: (as_operator(op), values) for name, (op, values) in realization.branches.items()}
        if not any(isinstance(op, StateSpace) for op, _ in branches.values()):
            return output
        has_met_one = True
        return realization.readout({name: _apply(op, values, rank) for name, (op, values) in branches.items()})

    def check(*_: object) -> None:
        if not has_met_one:
            kinds = ", ".join(sorted({type(layer).__name__ for layer in layers.values()})) or type(model).__name__
            raise AuditError(f"Truncation needs a recurrence, such as GLA or Mamba. {kinds} is not computed by one.")

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(replace_output, with_kwargs=True))
        hooks.enter_context(model.register_forward_hook(check))
        yield


def _apply(op: Operator, values: Tensor, rank: int) -> Tensor:
    if not isinstance(op, StateSpace):
        return op.apply(values)
    op = op.precise()
    u = values.detach().to(op.device).double()
    u = u if op.mask is None else torch.where(op.mask[:, None, :, None], u, 0)
    system = op.system()
    later = None if op.causal else _truncated_scan(system.flipped(), u.flip(2), rank).flip(2)
    return op.combine(_truncated_scan(system, u, rank), later, system, u).to(values)


def _truncated_scan(system: System, u: Tensor, rank: int) -> Tensor:
    """Run the recurrence on `u`, keeping `rank` directions of the state. `u` and the result are (B, G, L, P)."""
    size = system.write.shape[-1]
    state, gram, outputs = u.new_zeros(*u.shape[:2], size, u.shape[-1]), u.new_zeros(size, size), []  # gram is Z Zᵀ
    for t, (c, b, u_t) in enumerate(zip(*(x[..., None].unbind(2) for x in (*system[:2], u)), strict=True)):
        A = system.transition.at(t)
        state = A.apply(state) + b * u_t.mT
        outputs.append(c.mT @ state)
        gram = A.apply(A.apply(gram).mT) + b * b.mT
        kept = torch.linalg.eigh(gram).eigenvectors[..., max(size - rank, 0) :]  # they come smallest first
        state = kept @ (kept.mT @ state)
    return torch.cat(outputs, dim=2)
