"""Set up the device, the precision and the processes, through accelerate."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, gather_object

from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError


def world_size() -> int:
    """Return the number of processes that `torchrun` or `accelerate launch` started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_process() -> bool:
    return world_size() == 1 or os.environ.get("RANK", "0") == "0"


def _with_own_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: "PrivateAccelerator", *args: Any, **kwargs: Any) -> Any:
        with self.own_state():
            return method(self, *args, **kwargs)

    return call


def _entered_with_own_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def enter(self: "PrivateAccelerator", *args: Any, **kwargs: Any) -> Iterator[None]:
        with ExitStack() as stack:
            with self.own_state():
                stack.enter_context(method(self, *args, **kwargs))
            yield

    return enter


class PrivateAccelerator(Accelerator):
    """A PrivateAccelerator shares no state with the caller's accelerator, or with that of another run.

    accelerate keeps one state for the whole process. This class has its own, and swaps it in during each of the methods
    below. Any other call to accelerate that looks the state up must run inside `own_state`.
    """

    def __init__(self, **options: Any) -> None:
        self._states: dict[Any, dict[str, Any]] = {PartialState: {}, AcceleratorState: {}, GradientState: {}}
        with self.own_state():
            super().__init__(**options)

    @contextmanager
    def own_state(self) -> Iterator[None]:
        """Make accelerate find this accelerator's state, and put back the one before on leaving."""
        before = {kind: vars(kind)["_shared_state"] for kind in self._states}
        try:
            for kind, state in self._states.items():
                kind._shared_state = state
            yield
        finally:
            for kind, state in before.items():
                kind._shared_state = state

    prepare = _with_own_state(Accelerator.prepare)
    prepare_model = _with_own_state(Accelerator.prepare_model)
    clip_grad_norm_ = _with_own_state(Accelerator.clip_grad_norm_)
    reduce = _with_own_state(Accelerator.reduce)
    wait_for_everyone = _with_own_state(Accelerator.wait_for_everyone)
    autocast = _entered_with_own_state(Accelerator.autocast)
    no_sync = _entered_with_own_state(Accelerator.no_sync)

    def gather_lists(self, own: list[Any]) -> list[Any]:
        """Join the lists of all processes."""
        with self.own_state():
            return gather_object(own)


def start_accelerator(
    options: TrainerOptions, *, has_users_code: bool = False, is_large: bool = False
) -> PrivateAccelerator:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present["mps"] &= world_size() == 1 or options.device == "mps"  # it has no process group
    device = next(name for name in present if present[name]) if options.device == "auto" else options.device
    if not present[device]:
        raise InputError(f"trainer.device={device}, but torch finds no such device. Leave it out to use the best one.")
    precision = options.precision
    if precision == "auto":
        on_gpu = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        on_cpu = device == "cpu" and is_large and torch.cpu._is_avx512_bf16_supported()  # small products gain nothing
        precision = "bf16" if on_gpu or on_cpu else "fp32"
    if precision == "fp16" and device == "cpu":
        raise InputError("trainer.precision=fp16 needs a GPU. On a CPU, use bf16 or fp32.")
    accelerator = PrivateAccelerator(
        cpu=device == "cpu",
        mixed_precision="no" if precision == "fp32" else precision,
        dynamo_backend="no",  # the training step compiles its own model, and leaves the stored one as it is
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # the step weighs its microbatches itself
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_users_code)],
    )
    if accelerator.num_processes != world_size():
        raise InputError(f"On {device}, each process would train alone. Use trainer.device=cpu.")
    return accelerator
