"""Compile, without a GPU, the kernels that some calls would launch, and print what each needs as JSON.

    python -m tests.ops.compile_kernels 90 '[["filter", "dct", 2048, "bfloat16"]]' 232448

The arguments are the compute capability, the cases, and the bytes of shared memory. A case that its backend refuses has
no kernels. It runs as a program, because a process whose Triton interprets cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from zoo.ops import fft_conv, spectral_filter
from zoo.ops.activation.api import sine
from zoo.ops.dispatch import hardware
from zoo.ops.fftconv.api import spectrum
from zoo.ops.mamba.api import selective_scan
from zoo.ops.rope.api import apply_rope
from zoo.ops.shortconv.api import gated_short_conv, normed_short_conv, short_conv
from zoo.utils.errors import InputError


def pretend_gpu(capability, shared_memory):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    hardware.why_unavailable = lambda device: None
    hardware.shared_memory_bytes = lambda device: shared_memory


def accesses(ptx):
    """How often each kind of global access stands in the code, as in {"load 16": 3}. The number is in bytes."""
    counts = Counter(f"load {int(size, 0)}" for size in re.findall(r"cp\.async\.c[ag]\S* .*?\], .*?\], (\w+)", ptx))
    for way, vector, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx):
        counts[f"{'load' if way == 'ld' else 'store'} {int(vector or 1) * int(bits) // 8}"] += 1
    return dict(sorted(counts.items()))


def needs(kernel, compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": f"{kernel.fn.__module__.split('.')[-2]}.{compiled.name}",
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", compiled.asm["ptx"])),
        "accesses": accesses(compiled.asm["ptx"]),
    }


def compile_only(compiled_kernels):
    """Triton's own argument handling still runs, so this is the very code that a launch would build."""
    run = JITFunction.run

    def warm_up(kernel, *arguments, grid, warmup, **constants):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        if compiled.hash not in compiled_kernels:
            compiled_kernels[compiled.hash] = needs(kernel, compiled)

    JITFunction.run = warm_up


def call(op, variant, length, dtype, width=768, batch=2):
    def empty(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    def weight(*shape):
        return empty(*shape, dtype=torch.float32)

    x, mask = empty(batch, length, width), torch.ones(batch, length, dtype=torch.bool) if "masked" in variant else None
    if op == "filter":
        u = x.mT
        gates = {"post_gate": u, "backend": "triton"}
        if variant == "dct":
            return spectral_filter(u, u, **gates)
        if variant == "dft":
            response = empty(batch, width, length // 2 + 1, dtype=torch.complex64)
            return spectral_filter(u, response, transform="dft", **gates)
        taps = 2 * length - 1 if variant == "bidirectional" else length
        return fft_conv(u, weight(taps, width).T, mode=variant, **gates)
    if op == "transform":
        return spectrum(x.mT, variant, "triton")
    if op == "gates":
        streams, parameters = empty(batch, length, 3 * width), (weight(3 * width, 1, 3), weight(3 * width))
        return sum(
            gated_short_conv(streams, *parameters, past=2, mask=mask, post_gate=0, with_values=True, backend="triton")
        )
    if op == "silu":
        return short_conv(x, weight(width, 1, 4), weight(width), past=3, mask=mask, silu=True, backend="triton")
    if op == "norm":
        options = {"take_abs": True, "add": weight(length, width)} if "frequency" in variant else {}
        parameters, options = (
            (weight(width, 1, 3), weight(width)),
            options | {"gain": weight(width), "shift": weight(width)},
        )
        return normed_short_conv(x, *parameters, past=1, mask=mask, backend="triton", **options)
    if op == "sine":
        return sine(weight(length, width), weight(width), "triton")
    if op == "rope":
        return apply_rope(x.unflatten(2, (-1, min(width, 64))), backend="triton")
    B, options = empty(batch, length, 16), {"delta_softplus": True, "causal": variant == "causal", "backend": "triton"}
    return selective_scan(x, x, weight(width, 16), B, B, weight(width), x, **options)[0]


if __name__ == "__main__":
    pretend_gpu(int(sys.argv[1]), int(sys.argv[3]))
    compiled_kernels = {}
    compile_only(compiled_kernels)
    for case in json.loads(sys.argv[2]):
        with suppress(InputError):
            y = call(*case)
            y.backward(torch.empty_like(y))
        print(
            json.dumps({"triton": triton.__version__, "case": case, "kernels": list(compiled_kernels.values())}),
            flush=True,
        )
        compiled_kernels.clear()
