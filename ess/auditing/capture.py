"""Running a model once, to get the operators of its layers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from ess.errors import AuditError
from ess.metrics import as_operator
from ess.operators import Operator

Branches = dict[str, tuple[Operator, int]]  # each operator, and the channels that share one of its matrices
Layer = tuple[str, Callable[[], Branches]]  # a name, and a way to build its operators when their turn comes


def call_arguments(inputs: Any, mask: Tensor | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    keywords = {} if mask is None else {"mask": mask}
    if isinstance(inputs, Mapping):
        return (), {**inputs, **keywords}
    return inputs if isinstance(inputs, tuple) else (inputs,), keywords


def realizing_layers(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled wrapper lends its layer's attributes, and is no layer itself."""
    by_name = {name: module for name, module in model.named_modules() if getattr_static(module, "realize", None)}
    return {name or type(module).__name__: module for name, module in by_name.items()}


def capture_layers(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Layer]:
    """In the order of their calls. Only each layer's input is kept, so memory holds one operator at a time."""
    layers: list[Layer] = []
    calls: Counter[str] = Counter()

    def record(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[name] += 1
        copies = [_copied(value) for value in args], {key: _copied(value) for key, value in kwargs.items()}
        layers.append((name if calls[name] == 1 else f"{name}, call {calls[name]}", partial(_realize, module, *copies)))

    with ExitStack() as hooks:
        for name, module in realizing_layers(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        model(*args, **kwargs)
    if not layers:
        names = ", ".join(realizing_layers(model))
        raise AuditError(f"The model never called {names}. Call a layer as layer(x), not layer.forward(x).")
    return layers


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Eager eval mode without gradients. Modes, buffers and the random generators come back afterwards."""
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


def _realize(module: Any, args: list[Any], kwargs: dict[str, Any]) -> Branches:
    branches = getattr(module.realize(*args, **kwargs), "branches", None)
    if not isinstance(branches, Mapping) or not branches:
        raise AuditError("realize must return an ess.Realization with at least one branch.")
    if not all(isinstance(branch, tuple | list) and len(branch) == 2 for branch in branches.values()):
        raise AuditError("Each branch must be a pair: (operator, values).")
    return {name: _fitted(as_operator(op), values) for name, (op, values) in branches.items()}


def _fitted(op: Operator, values: Tensor) -> tuple[Operator, int]:
    """An operator may leave out the batch, and one matrix may serve every group of values."""
    fits = values.ndim == 4 and values.shape[2] == op.length
    if not fits or op.batch not in (1, len(values)) or op.groups not in (1, values.shape[1]):
        raise AuditError(f"Values must be (B, G, L, P) to fit an operator of {op.shape}, not {tuple(values.shape)}.")
    return op, values.shape[1] * values.shape[3] // op.groups


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value  # the model may go on to change it in place
