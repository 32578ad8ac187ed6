"""Run every kernel on tensors that touch a forbidden page, so that a stray read or write kills this process.

python -m tests.cpu.guarded
"""

import ctypes
import math
import mmap

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.cpu.cases import CASES, results

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(count, dtype, at_end):
    """A vector of NaN whose last or first byte lies next to a page that may not be touched."""
    size = count * dtype.itemsize
    pages = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for offset in (0, mmap.PAGESIZE + pages):
        assert mprotect(memory.data_ptr() + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - size if at_end else 0)
    return memory[start : start + size].view(dtype).fill_(torch.nan)


def check(case, at_end, is_half):
    def moved(tensor):
        dtype = torch.bfloat16 if is_half and not tensor.is_complex() else tensor.dtype
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return guarded(extent, dtype, at_end).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    empty = torch.empty
    torch.empty = lambda shape, dtype, device: guarded(math.prod(shape), dtype, at_end).view(shape)
    try:
        assert all(result.isfinite().all() for result in results(case, "numba", moved))
    finally:
        torch.empty = empty


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)  # so that the one scratch touches the page
    for name, cases in CASES.items():
        quick = settings(
            derandomize=True, max_examples=80, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        quick(given(cases, st.booleans(), st.booleans())(check))()
        print(name, flush=True)
