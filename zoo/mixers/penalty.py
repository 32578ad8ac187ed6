"""The regulariser `‖A − I‖` (Parnichkun et al., arXiv 2504.19561), which keeps a recurrence from forgetting."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from ess import Recurrence
from ess.auditing.capture import realizing_layers
from ess.operators import Modal
from zoo.utils.errors import InputError


class DecayPenalty:
    """Watches a model's layers that have `realize`. A call gives the penalty of the last forward pass.

        penalty = DecayPenalty(model)
        loss = criterion(model(x), y) + 0.1 * penalty()

    The penalty is the Frobenius norm of `A_t − I` for each head or channel, averaged over those, the real positions,
    the batch and the layers with a learned decay. `remove()`, or the end of a `with` block, stops the watching.

    Args:
        model: Any module that holds layers with `realize`.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = realizing_layers(model).values()
        self._names = sorted({type(layer).__name__ for layer in layers})
        if not self._names:
            raise InputError(f"{type(model).__name__} has no layer with a realize method, so no decay can be found.")
        self._latest: dict[nn.Module, list[Tensor]] = {}
        self._hooks = [layer.register_forward_pre_hook(self._record, with_kwargs=True) for layer in layers]

    def __call__(self) -> Tensor:
        if not self._latest:
            raise InputError("There is no forward pass to penalise. Run the model with gradients before each call.")
        distances = [distance for layer in self._latest.values() for distance in layer]
        self._latest.clear()
        if not distances:
            raise InputError(
                f"The decay penalty needs a recurrence with a learned decay, such as gla, wla or mamba. "
                f"Here, {' and '.join(self._names)} learns none."
            )
        return torch.stack(distances).mean()

    def remove(self) -> None:
        self._latest.clear()
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _record(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            operators = [op for op, _ in layer.realize(*args, **kwargs).branches.values()]
            self._latest[layer] = [_distance(op) for op in operators if _learns_decay(op)]


def _learns_decay(op: object) -> bool:
    if isinstance(op, Modal):
        return op.rates.requires_grad
    return isinstance(op, Recurrence) and any(t is not None and t.requires_grad for t in (op.log_decay, op.step))


def _distance(op: Recurrence | Modal) -> Tensor:
    if isinstance(op, Modal):  # of the moduli: turning forgets nothing
        return 2**0.5 * torch.linalg.vector_norm(op.rates[..., 0].expm1(), dim=-1).mean()
    log_decay = op.factors()[2]  # (B or 1, G or 1, L, N or 1)
    copies = op.state_size / log_decay.shape[-1]  # a scalar decay stands for N equal ones
    norms = copies**0.5 * torch.linalg.vector_norm(log_decay.expm1(), dim=-1).mean(1)  # (B or 1, L)
    return norms.mean() if op.mask is None else torch.where(op.mask, norms, 0).sum() / op.mask.sum().clamp(min=1)
