"""Compute the regulariser `‖A − I‖` (Parnichkun et al., arXiv 2504.19561), which keeps a recurrence from forgetting."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from ess import StateSpace
from ess.auditing.capture import realizing_layers
from ess.operators import Modal
from zoo.utils.errors import InputError


class DecayPenalty:
    """A DecayPenalty watches a model's layers that have `realize`. Call it for the penalty of the last forward pass.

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
            kwargs = {name: value for name, value in kwargs.items() if name != "seq_idx"}  # a decay is local
            distances = [_distance(op) for op, _ in layer.realize(*args, **kwargs).branches.values()]
            self._latest[layer] = [distance for distance in distances if distance is not None]


def _distance(op: object) -> Tensor | None:
    """Return the mean `‖A − I‖` of an operator, or None unless its transition is learned."""
    if isinstance(op, Modal) and op.rates.requires_grad:  # only the moduli count: a rotation forgets nothing
        return 2**0.5 * torch.linalg.vector_norm(op.rates[..., 0].expm1(), dim=-1).mean()
    if not isinstance(op, StateSpace):
        return None
    norms = op.system().transition.distance_from_identity(op.state_size).mean(1)  # (B or 1, L)
    if not norms.requires_grad:
        return None
    return norms.mean() if op.mask is None else torch.where(op.mask, norms, 0).sum() / op.mask.sum().clamp(min=1)
