"""Record a layer's calls within a model, so that each can be run again as a function of its input alone."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ess.auditing.capture import call_name, first_output
from ess.errors import AuditError


@dataclass
class Call:
    """A Call records one call of a layer, with copies of its arguments and of its output."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    raw_output: Any = None

    @property
    def x(self) -> Tensor:
        """Return the layer's input, (B, L, D)."""
        return self._batch_first(self._sequence())

    @property
    def output(self) -> Tensor:
        """Return what the layer gave within the model, with the batch first."""
        return self._batch_first(self.raw_output)

    def on_copies(self, sample: int, copies: Tensor) -> Tensor:
        """Run the layer on variants of one sample's input, (n, L, D), with that sample's other arguments."""
        sequence, given, batch = self._sequence(), self._batch_first(copies), len(self.x)
        axis = 1 if isinstance(self.module, nn.RNNBase) else 0  # its first state is (layers, B, units)

        def for_the_copies(tensor: Tensor) -> Tensor:
            if tensor is sequence:
                return given
            if tensor.ndim < 2 or tensor.shape[axis] != batch:
                return tensor
            return tensor.narrow(axis, sample, 1).repeat_interleave(len(copies), axis)

        args, kwargs = tree_map_only(Tensor, for_the_copies, (self.args, self.kwargs))
        return self._batch_first(first_output(self.module(*args, **kwargs)))

    def _sequence(self) -> Tensor:
        tensors = [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]
        if not tensors or tensors[0].ndim != 3 or not tensors[0].is_floating_point():
            raise AuditError("The layer's first argument is not a sequence of vectors, (B, L, D).")
        if isinstance(self.module, nn.MultiheadAttention):
            query, key = [*self.args, *(self.kwargs[name] for name in ("query", "key") if name in self.kwargs)][:2]
            if key is not query:
                raise AuditError("The layer's keys and queries are different tensors, as in cross-attention.")
        return tensors[0]

    def _batch_first(self, tensor: Any) -> Any:
        is_time_first = getattr(self.module, "batch_first", True) is False
        return tensor.transpose(0, 1) if is_time_first and isinstance(tensor, Tensor) else tensor


def record_calls(modules: Mapping[str, nn.Module], run_model: Callable[[], object]) -> list[Call]:
    """Run the model, and return the calls of these modules in their order."""
    calls: list[Call] = []
    counts: Counter[str] = Counter()

    def before(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        counts[name] += 1
        calls.append(Call(call_name(name, counts[name]), module, *_copied((args, kwargs))))

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        next(call for call in reversed(calls) if call.module is module).raw_output = _copied(first_output(output))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(after))
        run_model()
    return calls


def _copied(values: Any) -> Any:
    """Copy each tensor, since the model may go on to change it. One that is passed twice stays one tensor."""
    copies = {id(leaf): leaf.clone() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
    return tree_map_only(Tensor, lambda tensor: copies[id(tensor)], values)
