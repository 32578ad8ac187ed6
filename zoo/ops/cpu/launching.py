"""Launch a CPU kernel: check its arguments, and pack them as integers.

A kernel is a function `(job, scratch, arguments)`, where `arguments` is a `NamedTuple` whose fields have the types
below. Each job writes its own part of the outputs, so a result does not depend on which thread took which job.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from zoo.ops.cpu.compiling import helper, load_entry
from zoo.ops.cpu.scratch import MEMORY
from zoo.ops.cpu.threads import entry_for, run_jobs
from zoo.ops.cpu.vectors import LANES
from zoo.ops.launching import cdiv
from zoo.utils.errors import InputError

Input = Annotated[Any, "input"]  # a tensor or None. It is copied unless its last axis is contiguous
AnyInput = Annotated[Any, "any input"]  # for kernels that go by `read`, the axis before may be the contiguous one
Output = Annotated[Any, "output"]
Table = Annotated[Any, "table"]  # our own int64 tensor, which the kernel indexes unchecked
Floats = Annotated[Any, "floats"]  # the same in float32, as `Memory`
Mask = Annotated[Any, "mask"]  # a bool tensor or None, as its address or 0. The launcher must check its shape

NUMBA_TYPES = {
    **dict.fromkeys([Input, AnyInput, Output, Table], types.CPointer(types.int64)),
    Floats: MEMORY,
    **dict.fromkeys([int, bool, Mask], types.int64),
    float: types.float64,
}
ITEM_BYTES = {torch.float32: 4, torch.bfloat16: 2}
ABSENT, ANY_INDEX = (0,) * 10, 2**62
MAX_SIZE = 2**31 - 2 * LANES  # of an axis, since lanes are numbered in 32 bits

MIN_PARTS = 4
MIN_SHARED_WORK = 2**13  # numbers, below which waking a thread costs more than it saves


def parts() -> int:
    """Return how many jobs to split work into, for kernels in which each extra job has a cost.

    The count is the same for one to four threads, so sums then round the same way.
    """
    return max(torch.get_num_threads(), MIN_PARTS)


def vectors(count: int) -> int:
    return cdiv(count, LANES)


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a kernel writes a result of this one."""
    return dtype if dtype in ITEM_BYTES else torch.float32


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a kernel's output. Every tensor that a kernel writes is allocated here."""
    return torch.empty(shape, dtype=storage_dtype(dtype), device="cpu")


class Kernel:
    """A Kernel wraps a function, which is compiled or loaded from the cache at its first launch."""

    def __init__(self, function: Callable[[int, Any, Any], None]) -> None:
        self.function = function
        *_, self.arguments_type = (kind for name, kind in get_type_hints(function).items() if name != "return")
        self.kinds = get_type_hints(self.arguments_type, include_extras=True)

    def __call__(self, *, jobs: int, scratch: int, work: int, **arguments: Any) -> None:
        """Run the jobs. A thread gets `scratch` vectors, and `work` says how many numbers all jobs go through.

        The other arguments are the kernel's. A tensor that is left out is absent.
        """
        assert arguments.keys() <= self.kinds.keys()
        threads = torch.get_num_threads() if jobs > 1 and work >= MIN_SHARED_WORK else 1
        alive: list[Tensor] = []  # copies, which must outlive the launch
        words, descriptions = [], list(ABSENT)
        for name, kind in self.kinds.items():
            value: Any = arguments.get(name)
            if kind is int or kind is bool:
                words.append(value)
            elif kind is float:
                words.append(array("q", array("d", [value]).tobytes())[0])
            elif kind is Table or kind is Floats:
                words.append(_address(value, torch.int64 if kind is Table else torch.float32))
            elif value is None:
                words.append(0)
            elif kind is Mask:
                alive.append(value.contiguous())
                words.append(_address(alive[-1], torch.bool))
            else:
                layout = _layout(value.shape, value.stride(), value.dtype, kind is Input)
                if layout is None or not value.is_cpu or value.is_neg():
                    value = _readable_copy(value, is_output=kind is Output)
                    layout = _layout(value.shape, value.stride(), value.dtype, True)
                    alive.append(value)
                words.append(len(descriptions))
                descriptions += (value.data_ptr(), *layout)
        run_jobs(self._entry, words + descriptions, jobs, threads, empty((min(threads, jobs), scratch, LANES)))

    @cached_property
    def _entry(self) -> Any:
        name = f"{self.function.__module__}.{self.function.__name__}"
        return load_entry(
            name, lambda: entry_for(helper(self.function), _unpacker(self.arguments_type, list(self.kinds.values())))
        )


@lru_cache(maxsize=4096)
def _layout(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_by_rows: bool) -> Any:
    """Describe a tensor as `tensors.matrix` reads it, or return None if a kernel cannot take it as it lies.

    That is the fields of its first `Matrix` after the address, and then the count and the bytes of its samples and its
    heads. A tensor of three axes has samples and no heads. A single sample or head serves all.
    """
    if not 1 <= len(shape) <= 4 or max(shape) > MAX_SIZE:
        raise InputError(f"The CPU kernels cannot take a tensor of shape {tuple(shape)}. Use the backend 'torch'.")
    if (item := ITEM_BYTES.get(dtype)) is None:
        return None
    if len(shape) == 1:
        shape, strides = (1, *shape), (0, *strides)
    if strides[-1] == 1 or shape[-1] == 1:
        fields = [shape[-2], shape[-1], strides[-2] * item, item == 2, False]
    elif not is_by_rows and (strides[-2] == 1 or shape[-2] == 1):
        fields = [shape[-1], shape[-2], strides[-1] * item, item == 2, True]
    else:
        return None
    for axis in (0, 1):
        is_own = axis < len(shape) - 2 and shape[axis] != 1
        fields += (shape[axis], strides[axis] * item) if is_own else (ANY_INDEX, 0)
    return tuple(fields)


def _readable_copy(tensor: Tensor, *, is_output: bool) -> Tensor:
    if is_output or not tensor.is_cpu or tensor.is_complex():
        raise TypeError(f"A CPU kernel cannot take {tensor.dtype} with strides {tensor.stride()} on {tensor.device}.")
    return empty(tensor.shape, tensor.dtype).copy_(tensor)


def _address(table: Tensor, dtype: torch.dtype) -> int:
    if table.dtype != dtype or not table.is_cpu or not table.is_contiguous():
        raise TypeError(f"A kernel's table must be contiguous {dtype} on the CPU.")
    return table.data_ptr()


def _unpacker(arguments_type: type, kinds: Sequence[Any]) -> Any:
    result = types.BaseTuple.from_types([NUMBA_TYPES[kind] for kind in kinds], arguments_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        word, fields = ir.IntType(64), []
        block = builder.inttoptr(values[0], word.as_pointer())
        for place, kind in enumerate(kinds):
            value, wanted = builder.load(builder.gep(block, [word(place)])), context.get_value_type(NUMBA_TYPES[kind])
            if kind in (Input, AnyInput, Output):
                fields.append(builder.gep(block, [builder.add(value, word(len(kinds)))]))
            else:
                fields.append(
                    builder.inttoptr(value, wanted) if kind in (Table, Floats) else builder.bitcast(value, wanted)
                )
        return context.make_tuple(builder, result, fields)

    return intrinsic(lambda typing, address: (result(types.int64), emit))
