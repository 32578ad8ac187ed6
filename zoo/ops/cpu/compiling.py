"""Compile a kernel to machine code, and cache that on disk for each processor and each revision of the kernels.

Numba's own cache would miss an edit of a helper in another file, and would write beside the source.
"""

import ctypes
import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba

from zoo.utils.io import cache_folder, write_atomically

ENTRY = "entry"
Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calling one releases the GIL
# A kernel neither raises nor allocates. Numba would optimise a helper anew inside each of its callers, which doubles
# the time to compile, so it optimises nothing, and `_compile` does that once.
OPTIONS = {"error_model": "numpy", "_nrt": False, "_dbg_optnone": True}

_LOCK = threading.Lock()
_ENGINES: list[llvm.ExecutionEngine] = []  # they own the code


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call a function."""
    return numba.extending.register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)


def load_entry(name: str, build: Callable[[], Callable[[int], None]]) -> Any:
    """Return the C function `void(void*)` of that name. Where the cache lacks it, `build` gives its Python source."""
    with _LOCK:
        path = cache_folder("kernels") / _revision() / f"{name}.bin"
        code = _read(path)
        if code is None:
            _announce()
            code = _compile(build())
            with suppress(OSError):  # without a cache, each process compiles
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, hashlib.sha256(code).digest() + code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _ENGINES.append(engine)
        return Entry(engine.get_function_address(ENTRY))


@cache
def processor() -> tuple[str, str]:
    """Return the name and the features of the processor to compile for. Numba's variables can name another."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if numba.config.CPU_NAME:
        return numba.config.CPU_NAME, numba.config.CPU_FEATURES or ""
    return llvm.get_host_cpu_name(), numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()


def _machine() -> llvm.TargetMachine:
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)


@cache
def _revision() -> str:
    ops = Path(__file__).parents[1]
    sources = [file.read_bytes() for pattern in ("cpu/*.py", "*/cpu*.py") for file in sorted(ops.glob(pattern))]
    versions = numba.__version__, llvmlite.__version__, llvm.get_process_triple()
    return hashlib.sha256(repr((sources, versions, processor())).encode()).hexdigest()[:16]


def _read(path: Path) -> bytes | None:
    """Return the cached code, unless it is missing or fails its checksum."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


@cache
def _announce() -> None:
    logging.getLogger("zoo").warning("Compiling CPU kernels for this machine. Each takes seconds, and is then cached.")


def _compile(function: Callable[[int], None]) -> bytes:
    compiled = numba.cfunc(numba.void(numba.int64), **OPTIONS)(function)
    module, machine = llvm.parse_assembly(compiled.inspect_llvm().replace("noinline optnone", "nounwind")), _machine()
    # Once the helpers are private, LLVM sees that none fails, and drops the calls into Python that would report it.
    for own in (*module.functions, *module.global_variables):
        if not own.is_declaration:
            own.linkage = "external" if own.name == compiled.native_name else "internal"
    module.get_function(compiled.native_name).name = ENTRY
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    outside = [own.name for own in module.functions if own.is_declaration and not own.name.startswith("llvm.")]
    assert not outside, f"A kernel may not raise or allocate, and this one calls {outside}."
    return machine.emit_object(module)
