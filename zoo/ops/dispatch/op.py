"""Define what an op declares: its inputs, its backends, and what the dispatcher must know about a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

BackendName = Literal["auto", "numba", "triton", "flash-attn", "torch", "torch-fftconv", "reference"]
Inputs = Sequence[Tensor | None]
Outputs = tuple[Tensor, ...]

LARGE = 2**22  # numbers in the first input. Below it, kernel launches limit the speed, and above it memory does


class Passes(NamedTuple):
    """A Passes holds a forward pass and its own backward pass. Both take the inputs in the order that the op declares.

    forward(*inputs, save, **options)           -> the outputs, and what it saved if `save`
    backward(grads, saved, *inputs, **options)  -> a gradient or None for each input
    """

    forward: Callable[..., tuple[Outputs, Inputs]]
    backward: Callable[..., Inputs]
    saves: bool = False  # whether the backward pass needs more than the inputs


Form = Passes | Callable[..., Tensor | Outputs]  # a function is differentiated by autograd


class Case(NamedTuple):
    """A Case holds what decides a GPU kernel's code and its speed, beside the dtype."""

    variant: str
    width: int
    length: int


@dataclass(frozen=True)
class Backend:
    """A Backend is one way to run an op."""

    name: str
    load: Callable[["Call"], Form]  # it may import a compiler, so it is called late
    why_unsupported: Callable[["Call"], str | None] = lambda call: None
    devices: tuple[str, ...] | None = None  # the types on which `auto` considers it. None is all
    is_worth_it: Callable[["Call"], bool] = lambda call: True  # whether `auto` takes it for a call that it accepts
    needs_trial: bool = False  # whether `auto` takes it only once it has proved right and faster than torch


@dataclass(frozen=True)
class Op:
    """An Op declares a function of tensors and its backends.

    An input is a tensor or None. Any other argument is an option, and must be a literal.
    """

    name: str
    inputs: tuple[str, ...]
    reference: Callable[..., Tensor | Outputs]
    backends: tuple[Backend, ...]  # `auto` takes the first that accepts a call. One is `torch`, which accepts all
    empty_outputs: Callable[["Call"], Outputs]
    constants: tuple[str, ...] = ()  # the float inputs that have no gradient
    is_traceable: bool = False  # whether `torch.compile` may see the torch form, which it can then fuse
    has_free_length: bool = True  # whether one trace of that form serves every length, as an export must
    has_countable_torch_form: bool = True  # whether `FlopCounterMode` sees its work. If not, the reference is counted

    # For the trial of a GPU kernel:
    case: Callable[["Call"], Case] = lambda call: Case("", call.first.shape[-1], call.first.shape[1])
    per_sample: tuple[str, ...] = ()  # the inputs whose first axis is the batch, or 1
    make_valid: Callable[["Call"], "Call"] = lambda call: call  # turns a call on normal noise into a valid one
    checked_part: Callable[["Call"], "Call"] = lambda call: call  # what is small enough to repeat in float64

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def backend(self, name: str) -> Backend:
        """Return the backend of that name, or `torch` where the op has none."""
        for backend in self.backends:
            if backend.name == name:
                return backend
        return self.backend("torch")

    def call(self, **arguments: Any) -> "Call":
        """Sort the arguments into inputs and options. An input that is left out is None."""
        return Call(self, {name: arguments.pop(name, None) for name in self.inputs}, arguments)


OPS: dict[str, Op] = {}


@dataclass
class Call:
    """A Call holds an op with its arguments. `call[name]` is an input or an option."""

    op: Op
    inputs: Mapping[str, Tensor | None]
    options: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.inputs[name] if name in self.inputs else self.options[name]

    @property
    def first(self) -> Tensor:
        return self[self.op.inputs[0]]

    def tensors(self) -> dict[str, Tensor]:
        """Return the inputs that are present."""
        return {name: tensor for name, tensor in self.inputs.items() if tensor is not None}

    def replace(self, **inputs: Tensor | None) -> "Call":
        return Call(self.op, {**self.inputs, **inputs}, self.options)

    def torch_form(self) -> Form:
        return self.op.backend("torch").load(self)

    def key(self) -> str:
        """Name this call's entry in the tuning table. Lengths up to the same power of two share one."""
        variant, width, length = self.op.case(self)
        dtype, size = str(self.first.dtype).removeprefix("torch."), "large" if self.first.numel() > LARGE else "small"
        return f"{self.op.name} {variant} {dtype} D={width} L<={1 << (length - 1).bit_length()} {size}"

    def differentiable(self) -> list[str]:
        """Name the inputs that have a gradient."""
        return [
            name
            for name, tensor in self.tensors().items()
            if (tensor.is_floating_point() or tensor.is_complex()) and name not in self.op.constants
        ]

    def has_double_precision(self) -> bool:
        return any(tensor.dtype in (torch.float64, torch.complex128) for tensor in self.tensors().values())


def flags(**present: object) -> list[str]:
    """Name the arguments that are neither None nor False, for a `Case`."""
    return [name for name, value in present.items() if value is not None and value is not False]
