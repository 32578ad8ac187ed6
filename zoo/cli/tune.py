"""Check the options of `zoo tune`, run it and print its results."""

from typing import Any

import torch

from zoo.mixers import tuning
from zoo.mixers.registry import MIXERS
from zoo.ops.dispatch import hardware, table
from zoo.ops.fftconv.staged.plan import MAX_LENGTH
from zoo.settings import presets
from zoo.utils.errors import InputError, unknown
from zoo.utils.registry import check_options

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DEFAULTS: dict[str, Any] = {
    "mixers": ["orchid", "hyena", "m2", "gla", "mamba", "attention"],
    # The recall tasks have 2 tokens more than a power of two.
    "lengths": sorted([*(2**power for power in range(5, 18)), *(2**power + 2 for power in range(7, 18, 2))]),
    "dtypes": ["bfloat16"],
    "dim": 64,
    "batch_size": 32,
    "again": False,
}


def tune(names: list[str], settings: dict[str, Any]) -> None:
    if names:
        raise InputError(f"{names[0]!r} is not a setting. Write key=value, as in: zoo tune lengths=[1024,4096]")
    check_options("key", settings, DEFAULTS)
    settings = DEFAULTS | settings
    layers = _layers(settings)
    if not isinstance(settings["again"], bool):
        raise InputError(f"again is true or false, not {settings['again']}.")
    device = default_device()
    if reason := hardware.why_unavailable(device) or (not hardware.is_cuda(device) and "it needs an NVIDIA GPU"):
        raise InputError(f"The GPU kernels cannot be tuned: {reason}. The default backend needs no tuning.")
    with table.locked(device) as is_writable:
        if not is_writable:
            raise InputError(f"Cannot write {table.path_for(device)}. Set XDG_CACHE_HOME to a folder of your own.")

    print(f"Checking and timing the kernels of {len(layers)} layers, forward plus backward. The same command resumes.")
    shown: tuning.Entries = {}
    for number, (layer, entries) in enumerate(tuning.tune(layers, device, again=settings["again"]), 1):
        if isinstance(entries, str):
            print(f"{number}/{len(layers)}  {layer} did not run: {entries}", flush=True)
            continue
        print(f"{number}/{len(layers)}  {layer}", flush=True)
        for key, entry in entries.items():
            if key not in shown:
                print(f"  {key:84} {entry['backend']:12} {_evidence(entry)}", flush=True)
        shown |= entries
    wins = sum(entry["backend"] != "torch" for entry in shown.values())
    print(f"backend=auto uses a kernel in {wins} of these {len(shown)} cases. The table is {table.path_for(device)}")


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _evidence(entry: dict[str, Any]) -> str:
    if "failure" in entry:
        return f"failed: {entry['failure']}"
    ms = entry.get("ms", {})
    return "".join(f"{name} is {ms['torch'] / ms[name]:.2f} times as fast" for name in ms if name != "torch")


def _layers(settings: dict[str, Any]) -> list[tuning.Layer]:
    lengths, dim, batch_size = _listed(settings["lengths"]), settings["dim"], settings["batch_size"]
    if not lengths or not all(map(_is_count, lengths)):
        raise InputError(f"lengths must be whole numbers from 1 up, as in lengths=[1024,4096], not {lengths}.")
    if max(lengths) > MAX_LENGTH:
        raise InputError(f"The kernels take lengths up to {MAX_LENGTH:,}, not {max(lengths):,}.")
    for key in ("dim", "batch_size"):
        if not _is_count(settings[key]):
            raise InputError(f"{key} must be a whole number from 1 up, not {settings[key]}.")
    # With the presets of `zoo train`, since a short convolution has a kernel too.
    mixers = [
        presets.compose(mixer=name)["mixer"] | {"name": name} for name in _names(settings, "mixer", MIXERS.names())
    ]
    dtypes = [DTYPES[name] for name in _names(settings, "dtype", list(DTYPES))]
    return [
        tuning.Layer(mixer, batch_size, length, dim, dtype)
        for dtype in dtypes
        for length in lengths
        for mixer in mixers
    ]


def _names(settings: dict[str, Any], kind: str, known: list[str]) -> list[str]:
    names = [str(name) for name in _listed(settings[f"{kind}s"])]
    if not names:
        raise InputError(f"{kind}s is empty. Name at least one, as in {kind}s=[{known[0]}].")
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
    return names


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
