"""What `zoo tune` measured: one file for each GPU model, Triton version and revision of the kernels."""

import hashlib
import json
import os
import re
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zoo.errors import InputError
from zoo.files import read_text, write_atomically
from zoo.ops.fftconv.rows.plan import LINEAR_MODES, octave

FORMAT = 1
BACKENDS = ("torch", "triton")
KERNEL_SOURCES = sorted((Path(__file__).parents[1] / "fftconv/rows").glob("*.py"))

Entries = dict[str, dict[str, Any]]  # by `Case.key`; each has at least "backend"


class Case(NamedTuple):
    kind: str
    form: str  # "static" or "per-sample" weights, or "bare" for the transform alone
    dtype: torch.dtype
    length: int

    @property
    def key(self) -> str:
        """Linear convolutions share their tile up to the next power of two. Other kinds depend on the length."""
        size = octave(self.length) if self.kind in LINEAR_MODES else self.length
        return f"{self.kind} {self.form} {str(self.dtype).removeprefix('torch.')} {size}"


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def prefers_fused(device: torch.device, case: Case) -> bool:
    return in_use(device).get(case.key, {}).get("backend") == "triton"


@cache
def in_use(device: torch.device) -> Entries:
    """Read once, so that a backward pass goes the way of its forward pass."""
    try:
        return read(device)
    except InputError as error:
        warnings.warn(f"{error} Until then, convolutions use cuFFT.", stacklevel=1)
        return {}


@cache
def triton_version() -> str | None:
    """Some builds of torch bring Triton under the second name."""
    found = (package for name in ("triton", "pytorch-triton") for package in metadata.distributions(name=name))
    return next((package.version for package in found), None)


def path_for(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    revision = hashlib.sha256(b"".join(file.read_bytes() for file in KERNEL_SOURCES))
    stem = re.sub(r"[^\w.]+", "-", f"{name} triton {triton_version()} {revision.hexdigest()[:8]}")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixer-zoo", "tuning", f"{stem}.json")


def read(device: torch.device) -> Entries:
    path = path_for(device)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises under a folder that cannot be read)
        return {}
    try:
        stored = json.loads(read_text(path))
        if stored["format"] == FORMAT and all(map(_is_entry, stored["entries"].values())):
            return stored["entries"]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise InputError(f"{path} is not a tuning table of format {FORMAT}. Delete it and run `zoo tune` again.")


def _is_entry(entry: dict[str, Any]) -> bool:
    return entry["backend"] in BACKENDS and ("ms" not in entry or all(entry["ms"][name] > 0 for name in BACKENDS))


def record(device: torch.device, case: Case, entry: dict[str, Any]) -> None:
    path = path_for(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = read(device) | {case.key: entry}
    write_atomically(path, json.dumps({"format": FORMAT, "entries": entries}, indent=1) + "\n")
