"""The device and the precision, through accelerate."""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState

from zoo.errors import InputError
from zoo.ops.dispatch import table
from zoo.ops.dispatch.choice import why_unavailable
from zoo.ops.dispatch.tuning import cases_for
from zoo.ops.fftconv.rows.plan import longest
from zoo.training.config import RunConfig, TrainerOptions


def start_accelerator(options: TrainerOptions, *, has_users_code: bool = False) -> Accelerator:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = next(name for name in present if present[name]) if options.device == "auto" else options.device
    if not present[device]:
        raise InputError(f"trainer.device={device}, but torch finds no such device. Leave it out to use the best one.")
    precision = options.precision
    if precision == "auto":
        precision = "bf16" if device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if precision == "fp16" and device == "cpu":
        raise InputError("trainer.precision=fp16 needs a GPU. On a CPU, use bf16 or fp32.")
    # accelerate keeps one state per process, and would refuse a second run with other settings.
    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(
        cpu=device == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_users_code)],
    )


def tuning_advice(config: RunConfig, length: int, accelerator: Accelerator) -> str | None:
    """For a run whose long convolutions could be faster on this GPU."""
    device = accelerator.device
    if not any(mixer.get("backend") == "auto" for mixer in config.mixers):
        return None
    if not table.is_cuda(device) or why_unavailable(device):
        return None
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(accelerator.mixed_precision, "float32")
    if length > longest(getattr(torch, dtype)):
        return None
    if all(case.key in table.in_use(device) for case in cases_for([length], [getattr(torch, dtype)])):
        return None
    return f"This GPU is not tuned for this run. To try the fused kernels: zoo tune lengths={length} dtypes={dtype}"
