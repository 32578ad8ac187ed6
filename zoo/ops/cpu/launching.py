"""Running a kernel: its arguments are checked and packed as integers, and torch's own threads share its jobs.

A kernel is a function `(job, scratch, arguments)`, where `arguments` is a `NamedTuple` whose fields have the types
below. Each job writes its own part of the outputs, so a result does not depend on which thread took which job.
"""

import ctypes
import os
import platform
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Annotated, Any, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from zoo.ops.cpu.compiling import helper, load_entry
from zoo.ops.cpu.scratch import MEMORY, integers_at, memory_at
from zoo.ops.cpu.vectors import LANES, call_llvm
from zoo.ops.launching import cdiv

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
NEXT_JOB, JOBS, SHARE, NEXT_THREAD, SCRATCH, SCRATCH_VECTORS, HEADER = range(7)
TURNS = 8  # in which a thread takes its jobs. Those of a turn are neighbours, so each finds its first rows prefetched
FLUSH_DENORMALS = 0x8040  # in x86's MXCSR. A fading state becomes denormal, which some processors take 100 cycles for

MIN_PARTS = 4
MIN_SHARED_WORK = 2**13  # numbers, below which waking a thread costs more than it saves


def parts() -> int:
    """Return how many jobs to cut work into where more jobs cost more. Up to four threads, the sums are the same."""
    return max(torch.get_num_threads(), MIN_PARTS)


def vectors(count: int) -> int:
    return cdiv(count, LANES)


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a kernel writes a result of this one."""
    return dtype if dtype in ITEM_BYTES else torch.float32


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate an output. All that kernels write comes from here."""
    return torch.empty(shape, dtype=storage_dtype(dtype), device="cpu")


class Kernel:
    """A kernel, which is compiled or loaded at its first launch."""

    def __init__(self, function: Callable[[int, Any, Any], None]) -> None:
        self.function = function
        *_, self.arguments_type = (kind for name, kind in get_type_hints(function).items() if name != "return")
        self.kinds = list(get_type_hints(self.arguments_type, include_extras=True).values())

    def __call__(self, arguments: Any, *, jobs: int, scratch: int, work: int) -> None:
        """Run the jobs. A thread gets `scratch` vectors, and `work` says how many numbers all jobs go through."""
        threads = torch.get_num_threads() if jobs > 1 and work >= MIN_SHARED_WORK else 1
        memory = empty((min(threads, jobs), scratch, LANES))
        alive, descriptions = [], list(ABSENT)
        words = [0, jobs, max(jobs // (TURNS * threads), 1), 0, memory.data_ptr(), scratch]
        for kind, value in zip(self.kinds, arguments, strict=True):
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
                alive.append(value if kind is Output else _readable(value, may_be_transposed=kind is AnyInput))
                words.append(len(descriptions))
                descriptions += describe(alive[-1])
        block = array("q", words + descriptions)
        _run(self._entry, block.buffer_info()[0], threads)

    @cached_property
    def _entry(self) -> Any:
        return load_entry(f"{self.function.__module__}.{self.function.__name__}", self._build)

    def _build(self) -> Callable[[int], None]:
        body, unpack = helper(self.function), _unpacker(self.arguments_type, self.kinds)

        def take_jobs(address: int) -> None:
            header, arguments = integers_at(address), unpack(address)
            jobs, share = header[JOBS], header[SHARE]
            first = _take(address + 8 * NEXT_JOB, share)
            if first < jobs:
                scratch = memory_at(header[SCRATCH]) + _take(address + 8 * NEXT_THREAD, 1) * header[SCRATCH_VECTORS]
                mode = _float_mode()
                _set_float_mode(mode | FLUSH_DENORMALS)
                while first < jobs:
                    for job in range(first, min(first + share, jobs)):
                        body(job, scratch, arguments)
                    first = _take(address + 8 * NEXT_JOB, share)
                _set_float_mode(mode)

        return take_jobs


def describe(tensor: Tensor) -> tuple[int, ...]:
    """Return the fields of the tensor's first `Matrix`, and then the count and the bytes of its samples and heads.

    Axes that it lacks come first, but a tensor of three has samples and no heads. A single sample or head serves all.
    """
    shape, strides, item = tensor.shape, tensor.stride(), ITEM_BYTES.get(tensor.dtype)
    if item is None or not tensor.is_cpu or not 1 <= len(shape) <= 4 or max(shape) > MAX_SIZE:
        raise TypeError(f"A CPU kernel cannot take a {tensor.dtype} tensor {tuple(shape)} on {tensor.device}.")
    if len(shape) == 1:
        shape, strides = (1, *shape), (0, *strides)
    if strides[-1] == 1 or shape[-1] == 1:
        fields = [tensor.data_ptr(), shape[-2], shape[-1], strides[-2] * item, item == 2, False]
    elif strides[-2] == 1 or shape[-2] == 1:
        fields = [tensor.data_ptr(), shape[-1], shape[-2], strides[-1] * item, item == 2, True]
    else:
        raise TypeError(f"A CPU kernel needs one of the last two axes to be contiguous, not the strides {strides}.")
    for axis in (0, 1):
        fields += (shape[axis], strides[axis] * item) if axis < len(shape) - 2 and shape[axis] != 1 else (ANY_INDEX, 0)
    return tuple(fields)


def _readable(tensor: Tensor, *, may_be_transposed: bool) -> Tensor:
    if tensor.dtype not in ITEM_BYTES or tensor.is_neg():
        tensor = tensor.float().resolve_neg()
    strides = tensor.stride()
    is_transposed = may_be_transposed and len(strides) > 1 and strides[-2] == 1
    return tensor if strides[-1] == 1 or is_transposed else tensor.contiguous()


def _address(table: Tensor, dtype: torch.dtype) -> int:
    if table.dtype != dtype or not table.is_cpu or not table.is_contiguous():
        raise TypeError(f"A kernel's table must be contiguous {dtype} on the CPU.")
    return table.data_ptr()


def _run(entry: Any, address: int, threads: int) -> None:
    if threads == 1:
        entry(address)
    elif (parallel := _openmp()) is not None:
        parallel(entry, address, threads, 0)
    else:
        others = [_pool(os.getpid(), threads - 1).submit(entry, address) for _ in range(threads - 1)]
        try:
            entry(address)
        finally:  # the arguments must outlive every thread
            for other in others:
                other.result()


@cache
def _openmp() -> Any:
    """Find how torch starts a parallel region. Its threads spin between ops, and would slow a pool of our own down."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return threads for a torch without OpenMP. They do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(threads)


def _unpacker(arguments_type: type, kinds: Sequence[Any]) -> Any:
    result = types.BaseTuple.from_types([NUMBA_TYPES[kind] for kind in kinds], arguments_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        word, fields = ir.IntType(64), []
        block = builder.inttoptr(values[0], word.as_pointer())
        for place, kind in enumerate(kinds, HEADER):
            value, wanted = builder.load(builder.gep(block, [word(place)])), context.get_value_type(NUMBA_TYPES[kind])
            if kind in (Input, AnyInput, Output):
                fields.append(builder.gep(block, [builder.add(value, word(HEADER + len(kinds)))]))
            else:
                fields.append(
                    builder.inttoptr(value, wanted) if kind in (Table, Floats) else builder.bitcast(value, wanted)
                )
        return context.make_tuple(builder, result, fields)

    return intrinsic(lambda typing, address: (result(types.int64), emit))


@intrinsic
def _take(typing: Any, address: Any, count: Any) -> Any:
    """Add `count` to the integer at an address, atomically, and return what it was."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        word = values[0].type
        return builder.atomic_rmw("add", builder.inttoptr(values[0], word.as_pointer()), values[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


def _move_float_mode(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    slot = cgutils.alloca_once_value(builder, mode)
    if platform.machine().lower() in ("x86_64", "amd64"):
        call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), slot)
    return builder.load(slot)


@intrinsic
def _float_mode(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: _move_float_mode(builder, "stmxcsr", ir.IntType(32)(0))


@intrinsic
def _set_float_mode(typing: Any, mode: Any) -> Any:
    return types.int32(types.int32), lambda context, builder, _, values: _move_float_mode(builder, "ldmxcsr", *values)
