"""Run a model once, to get the operators of its layers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from inspect import getattr_static
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ess.errors import AuditError
from ess.metrics import as_operator
from ess.operators import Operator
from ess.realization import Realization

Branches = dict[str, tuple[Operator, int]]  # each operator, and the channels that share one of its matrices


NOT_CALLED = "the model did not call it on these inputs"


class Layer(NamedTuple):
    """A Layer records one call of a layer.

    Its operators are built only when it is measured, so memory holds the operators of one layer at a time.
    """

    name: str
    realize: Callable[[], Realization]
    output: Tensor | None = None  # what the realization must give, where that is in doubt


class Capture(NamedTuple):
    layers: list[Layer]  # in the order of their calls
    unmeasured: dict[str, str]  # the reason, by name
    mixers: dict[str, nn.Module]  # the modules, with or without `realize`, whose Jacobian can be taken
    run_model: Callable[[], object]  # runs the model once more, on the same inputs


def call_arguments(inputs: Any, mask: Tensor | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    keywords = {} if mask is None else {"mask": mask}
    if isinstance(inputs, Mapping):
        return (), {**inputs, **keywords}
    return inputs if isinstance(inputs, tuple) else (inputs,), keywords


def realizing_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have a `realize` method, by name.

    A compiled wrapper is left out, since it only forwards the attributes of the layer inside it.
    """
    by_name = {name: module for name, module in model.named_modules() if getattr_static(module, "realize", None)}
    return {name or type(module).__name__: module for name, module in by_name.items()}


@contextmanager
def recording(model: nn.Module, layers: list[Layer]) -> Iterator[None]:
    """Append each call of a layer that has `realize`, with a copy of its input."""
    calls: dict[nn.Module, int] = {}

    def before(name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        copies = {key: _copied(value) for key, value in kwargs.items()}
        calls[module] = len(layers)
        layers.append(Layer(name, partial(module.realize, *map(_copied, args), **copies)))

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        output = first_output(output)
        if isinstance(output, Tensor) and not getattr(module, "_realize_is_tested", False):
            layers[calls[module]] = layers[calls[module]]._replace(output=output.clone())

    with ExitStack() as hooks:
        for name, module in realizing_layers(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, prepend=True))
        yield


def capture_layers(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Capture:
    """Find the model's mixers. A model in which none is known counts as one layer."""
    layers: list[Layer] = []
    with recording(model, layers):
        model(*args, **kwargs)
    realizing = realizing_layers(model)
    if realizing and not layers:
        names = ", ".join(realizing)
        raise AuditError(f"The model never called {names}. Call a layer as layer(x), not layer.forward(x).")
    called = {layer.name for layer in layers}
    unmeasured = {name: NOT_CALLED for name in realizing if name not in called}
    mixers = _outermost_mixers(model) or {type(model).__name__: model}
    for name, module in mixers.items():
        if not realizing_layers(module):
            unmeasured[name] = f"{type(module).__name__} has no realize method"
    return Capture(numbered(layers), unmeasured, mixers, partial(model, *args, **kwargs))


def _outermost_mixers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers with `realize`, torch's own mixers and zoo's, but none that lies within another."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_known = isinstance(module, nn.RNNBase | nn.MultiheadAttention) or is_a(module, "Mixer")
        if is_known or getattr_static(module, "realize", None):
            if module is model:
                return {type(model).__name__: model}
            if not any(is_related(name, other) for other in found):
                found[name] = module
    return found


def is_a(module: nn.Module, name: str) -> bool:
    """Check a module's class by its name, since the auditor does not import the libraries that define it."""
    return any(cls.__name__ == name for cls in type(module).__mro__)


def first_output(output: Any) -> Any:
    """Return what a layer passes on, without the state or the weights that it may return beside it."""
    return output[0] if isinstance(output, tuple | list) and output else output


def is_related(path: str, other: str) -> bool:
    """Test whether two module paths are the same, or one lies inside the other."""
    return f"{path}.".startswith(f"{other}.") or f"{other}.".startswith(f"{path}.")


def numbered(layers: list[Layer]) -> list[Layer]:
    """Return the layers with a distinct name for each repeated call, such as `mixer, call 2`."""
    calls: Counter[str] = Counter()
    renamed = []
    for layer in layers:
        calls[layer.name] += 1
        renamed.append(layer._replace(name=call_name(layer.name, calls[layer.name])))
    return renamed


def call_name(name: str, count: int) -> str:
    """Name a layer's call. The first has the layer's own name."""
    return name if count == 1 else f"{name}, call {count}"


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Run the model eagerly in eval mode without gradients, then restore its modes, buffers and random generators."""
    modes = {module: module.training for module in model.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    # Compiled code skips hooks that came after it. Importing the compiler is slow, and no model needs it before then.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        with eager, torch.no_grad(), torch.random.fork_rng(gpus):
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for module, name, buffer, content in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, content):
                buffer.data = content


def branches_of(realization: Realization) -> Branches:
    branches = getattr(realization, "branches", None)
    if not isinstance(branches, Mapping) or not branches:
        raise AuditError("realize must return an ess.Realization with at least one branch.")
    if not all(isinstance(branch, tuple | list) and len(branch) == 2 for branch in branches.values()):
        raise AuditError("Each branch must be a pair: (operator, values).")
    return {name: _fitted(as_operator(op), values) for name, (op, values) in branches.items()}


def _fitted(op: Operator, values: Tensor) -> tuple[Operator, int]:
    """Check that an operator fits its values. Return it for the whole batch, and how many channels share a matrix.

    An operator may leave out the batch, and one matrix may serve every group of values.
    """
    fits = values.ndim == 4 and values.shape[2] == op.length
    if not fits or op.batch not in (1, len(values)) or op.groups not in (1, values.shape[1]):
        raise AuditError(f"Values must be (B, G, L, P) to fit an operator of {op.shape}, not {tuple(values.shape)}.")
    return op.expanded(len(values)), values.shape[1] * values.shape[3] // op.groups


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value  # the model may go on to change it in place
