"""The kernels compile for sm_80, 86, 89 and 90, under the installed Triton and under the oldest that is supported.

`ZOO_OLDEST_TRITON` names a folder that the oldest was installed into.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that a block can have
SMALL_SPILL = 64  # bytes of a thread

# A case is (op, variant, length, dtype, width, batch), as `compile_kernels.call` takes it.
MAIN = [  # no spills, and 16-byte accesses: width 768, and the default recall model
    *(("filter", kind, length, "bfloat16") for kind in ("dct", "causal") for length in (2048, 16_384)),
    *(("filter", kind, 2048, "bfloat16") for kind in ("dft", "bidirectional")),
    *(("filter", kind, 130, "bfloat16", 64, 32) for kind in ("dct", "causal")),
    ("filter", "dct", 4098, "bfloat16"),
    *((op, "", 2048, "bfloat16") for op in ("gates", "silu", "rope")),
    *(("norm", variant, 2048, "bfloat16") for variant in ("time", "frequency")),
    *((op, "masked", 130, "bfloat16", 64, 32) for op in ("gates", "norm")),
    ("scan", "both", 2048, "bfloat16"),
    ("scan", "causal", 130, "bfloat16", 128, 32),
]
OTHER = [
    ("filter", "dct", 2048, "float32"),
    ("filter", "causal", 2048, "float16"),
    ("transform", "dft", 2048, "bfloat16"),
    *((op, "causal", 256, "float32") for op in ("gates", "silu", "norm", "scan")),
    # The compiler turns each size of 1 into a constant, which the interpreter does not.
    *(("filter", kind, 1, "float32", 1, 1) for kind in ("dct", "dft", "circular")),
    *((op, "causal", 1, "float32", 1, 1) for op in ("gates", "norm", "scan")),
    ("sine", "", 2048, "float32", 128),
    ("rope", "", 1, "float32", 2, 1),
]
WIDEST = [("norm", "masked frequency", 64, dtype, width) for dtype in ("float32", "bfloat16") for width in (4096, 8192)]


@pytest.mark.slow
@pytest.mark.parametrize("cases", [MAIN, OTHER, WIDEST], ids=["main", "other", "widest"])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_the_kernels_compile(version, capability, cases):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    if version == "oldest":
        environment["PYTHONPATH"] = os.environ.get("ZOO_OLDEST_TRITON") or pytest.skip("ZOO_OLDEST_TRITON is not set")
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(capability), json.dumps(cases)]
    command.append(str(SHARED_MEMORY[capability]))
    lines = list(map(json.loads, subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()))
    too_wide = [case for case in WIDEST if case[4] == 8192] if capability in (86, 89) else []
    assert [bool(line["kernels"]) for line in lines] == [case not in too_wide for case in cases]
    assert version == "installed" or lines[0]["triton"].startswith("3.6.")
    kernels = [(line["case"], kernel) for line in lines for kernel in line["kernels"]]
    assert [(case, kernel, fault) for case, kernel in kernels for fault in faults(case, kernel, capability)] == []


def faults(case, kernel, capability):
    accesses, is_main = kernel["accesses"], tuple(case) in MAIN
    if kernel["shared"] > SHARED_MEMORY[capability]:
        yield "too much shared memory"
    if kernel["kernel"].startswith("staged.stage") and not kernel["tensor_cores"]:
        yield "no tensor cores"
    if is_main and kernel["spilled"] > (SMALL_SPILL if case[0] == "scan" and capability in (86, 89) else 0):
        yield "spills"
    if not is_main:
        return
    if not ("load 16" in accesses and "store 16" in accesses):
        yield "no 16-byte accesses"
    # Index tables, masks, per-channel weights and the smallest matrices are narrower than signals.
    # The scan's tiles hold 8 bytes of bfloat16 for a thread, since larger ones would spill.
    narrow = {"load 2", "store 2"} if case[0] == "scan" else {"load 2", "store 2", "store 8"}
    if narrow & set(accesses):
        yield "narrow accesses"
