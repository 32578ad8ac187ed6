"""The options and the output of `zoo tune`."""

from typing import Any

import torch

from zoo.errors import InputError, unknown
from zoo.ops.dispatch import table, tuning
from zoo.ops.dispatch.choice import why_unavailable
from zoo.ops.fftconv.rows.plan import longest
from zoo.registry import check_options

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def tune(names: list[str], settings: dict[str, Any]) -> None:
    if names:
        raise InputError(f"{names[0]!r} is not a setting. Write key=value, as in: zoo tune lengths=[1024,4096]")
    check_options("key", settings, ["lengths", "dtypes", "again"])
    lengths, dtypes = _lengths(settings), _dtypes(settings)
    if max(lengths) > (most := max(map(longest, dtypes))):
        raise InputError(f"In these dtypes, the fused kernels take lengths up to {most:,}, not {max(lengths):,}.")
    cases = tuning.cases_for(lengths, dtypes)
    if not isinstance(again := settings.get("again", False), bool):
        raise InputError(f"again is true or false, not {again}.")
    device = default_device()
    if obstacle := why_unavailable(device) or (not table.is_cuda(device) and "it needs an NVIDIA GPU"):
        raise InputError(f"The triton backend cannot be tuned: {obstacle}. The default backend needs no tuning.")

    print(f"Checking and timing {len(cases)} cases, forward plus backward. The same command resumes.")
    wins = 0
    for number, (case, entry) in enumerate(tuning.tune(cases, device, again=again), 1):
        wins += entry["backend"] == "triton"
        print(f"{number:3}/{len(cases)}  {case.key:42} {entry['backend']:7} {_evidence(entry)}", flush=True)
    print(f"backend=auto now uses the fused kernels in {wins} of these cases. The table is {table.path_for(device)}")


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _evidence(entry: dict[str, Any]) -> str:
    if "failure" in entry:
        return f"triton failed: {entry['failure']}"
    return f"triton is {entry['ms']['torch'] / entry['ms']['triton']:.2f} times as fast" if "ms" in entry else ""


def _lengths(settings: dict[str, Any]) -> list[int]:
    lengths = _listed(settings.get("lengths", list(tuning.LENGTHS)))
    if not lengths or not all(type(length) is int and length > 0 for length in lengths):
        raise InputError(f"lengths must be whole numbers from 1 up, as in lengths=[1024,4096], not {lengths}.")
    return lengths


def _dtypes(settings: dict[str, Any]) -> list[torch.dtype]:
    names = [str(name) for name in _listed(settings.get("dtypes", "bfloat16"))]
    if not names:
        raise InputError("dtypes is empty. Name at least one, as in dtypes=[float32].")
    for name in names:
        if name not in DTYPES:
            raise unknown("dtype", name, DTYPES)
    return [DTYPES[name] for name in names]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
