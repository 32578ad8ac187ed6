"""Compile, without a GPU, the kernels that some calls would launch, and print what each needs as JSON.

It runs as a program, because a process whose Triton interprets cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from zoo.ops.fftconv.rows import kernels, launch


def pretend_gpu(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)


def needs(compiled, devices):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": compiled.name,
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", compiled.asm["ptx"])),
        "devices": sorted(devices),
    }


def devices_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from devices_in(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument.device.type


def compile_only(kernel, found):
    """Triton's own argument handling still runs, so this is the very code that a launch would build."""
    run = kernel.run

    def warm_up(*arguments, grid, warmup, **constants):
        found.append(needs(run(*arguments, grid=grid, warmup=True, **constants), set(devices_in(arguments))))

    kernel.run = warm_up


def call(kind, length, dtype, per_sample, bare=False):
    """A `bare` call has one row and no gates."""
    batch, width = (1, 1) if bare else (64, 768)
    u = torch.empty(batch, width, length, dtype=getattr(torch, dtype), device="meta")
    if kind.endswith("transform"):
        launch.adjoint(launch.analyse(u, kind[:3]), kind[:3], length)
        return
    taps = {"dft": length // 2 + 1, "bidirectional": 2 * length - 1}.get(kind, length)
    weights_dtype = torch.complex64 if kind == "dft" else torch.float32
    weights, gate = u.new_empty(batch if per_sample else 1, width, taps, dtype=weights_dtype), None if bare else u
    launch.backward(launch.forward(u, weights, gate, gate, kind), u, weights, gate, gate, kind)


if __name__ == "__main__":
    pretend_gpu(int(sys.argv[1]))
    found = []
    for kernel in (kernels.filter_forward, kernels.filter_backward, kernels.transform, kernels.outer_pass):
        compile_only(kernel, found)
    for case in json.loads(sys.argv[2]):
        call(*case)
        print(json.dumps({"case": case, "kernels": found}), flush=True)
        found.clear()
