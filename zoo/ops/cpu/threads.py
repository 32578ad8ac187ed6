"""Share a kernel's jobs between torch's threads.

Thread i starts on the i-th range of the jobs, as it does in torch's own loops, so it finds what the last op left in its
cache. When that is done, it helps with the other ranges.
"""

import ctypes
import os
import platform
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from zoo.ops.cpu.scratch import integers_at, memory_at
from zoo.ops.cpu.vectors import call_llvm

# The integers of a launch start with these. The kernel's arguments follow, and then a counter for each thread's range.
JOBS, THREADS, THREAD_NUMBER, ARRIVALS, SCRATCH, SCRATCH_VECTORS, COUNTERS, HEADER = range(8)
LINE = 8  # integers. Each counter has its own line of the cache
FLUSH_DENORMALS = 0x8040  # in x86's MXCSR. A fading state becomes denormal, which some processors take 100 cycles for


def run_jobs(entry: Any, arguments: list[int], jobs: int, threads: int, scratch: torch.Tensor) -> None:
    """Run `entry` on each thread. `scratch` has a row for each thread that can get a job."""
    parallel, thread_number = _openmp() if threads > 1 else (None, 0)
    header = [jobs, len(scratch), thread_number, 0, scratch.data_ptr(), scratch.shape[1], HEADER + len(arguments)]
    block = array("q", header + arguments + [0] * (LINE * len(scratch)))
    address = block.buffer_info()[0]
    if threads == 1:
        entry(address)
    elif parallel is not None:
        parallel(entry, address, threads, 0)
    else:
        others = [_pool(os.getpid(), threads - 1).submit(entry, address) for _ in range(threads - 1)]
        try:
            entry(address)
        finally:  # the block must outlive every thread
            for other in others:
                other.result()


def entry_for(kernel: Callable[..., None], unpack: Callable[[int], Any]) -> Callable[[int], None]:
    """Return what each thread runs. `unpack` makes the kernel's arguments from the integers at an address."""

    def take_jobs(address: int) -> None:
        header, arguments = integers_at(address), unpack(address + 8 * HEADER)
        jobs, threads = header[JOBS], header[THREADS]
        own = _call(header[THREAD_NUMBER]) if header[THREAD_NUMBER] else _increment(address + 8 * ARRIVALS)
        scratch, mode = memory_at(header[SCRATCH]) + own * header[SCRATCH_VECTORS], _float_mode()
        _set_float_mode(mode | FLUSH_DENORMALS)
        for turn in range(threads if own < threads else 0):
            owner = (own + turn) % threads
            counter = address + 8 * (header[COUNTERS] + LINE * owner)
            first, last = jobs * owner // threads, jobs * (owner + 1) // threads
            job = first + _increment(counter)
            while job < last:
                kernel(job, scratch, arguments)
                job = first + _increment(counter)
        _set_float_mode(mode)

    return take_jobs


@cache
def _openmp() -> tuple[Any, int]:
    """Find how torch starts a parallel region, and the address of the function that numbers its threads.

    Those threads spin between ops, so they would slow a pool of our own down.
    """
    library = ctypes.CDLL(torch._C.__file__)  # a lookup also searches what it links to
    if not hasattr(library, "GOMP_parallel"):
        return None, 0
    library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return library.GOMP_parallel, ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Return threads for a torch without OpenMP. They do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(threads)


@intrinsic
def _call(typing: Any, address: Any) -> Any:
    """Call the C function `int(void)` at an address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), emit


@intrinsic
def _increment(typing: Any, address: Any) -> Any:
    """Add 1 to the integer at an address, atomically, and return what it was."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        word = values[0].type
        return builder.atomic_rmw("add", builder.inttoptr(values[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(types.int64), emit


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
