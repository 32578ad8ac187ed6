"""Check a run before it has a folder, above all for slips in a user's mixer that silently give wrong figures."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ess import Recurrence
from ess.auditing.check import disagreement
from zoo.mixers.base import Mixer, takes_mask, takes_no_mask
from zoo.mixers.penalty import DecayPenalty
from zoo.mixers.registry import MIXERS
from zoo.runs.model import build_backbone, for_the_cpu
from zoo.runs.run import Run
from zoo.settings.schema import RunConfig, Spec
from zoo.utils.errors import InputError, first_line
from zoo.utils.seeding import global_seed

MAX_DENSE_LENGTH = 256
EXAMPLES_WITH_PADDING = 32
ROUND_OFF = 1e-3  # of the largest output; an FFT spreads some over the past


def check_decay_penalty(config: RunConfig) -> None:
    """Refuse `trainer.decay_penalty` for mixers without a learned decay."""
    if config.trainer.decay_penalty:
        backbone = build_backbone(for_the_cpu(config.mixers), config.model)
        with DecayPenalty(backbone) as penalty:
            backbone(torch.zeros(1, config.mixers[0]["seq_len"], backbone.dim))
            penalty()


def check_mixers_take_masks(run: Run) -> None:
    """Refuse a user's mixer that takes no mask, for a task that pads."""
    for spec in run.config.users_mixers:
        if (
            not takes_mask(mixer := _with_inputs(spec, run, run.task.seq_len)[0])
            and run.examples(EXAMPLES_WITH_PADDING).mask is not None
        ):
            raise takes_no_mask(mixer)


@torch.no_grad()
def check_users_mixers(run: Run) -> None:
    check_mixers_take_masks(run)
    for spec in run.config.users_mixers:
        name = spec.name
        mixer, x = _with_inputs(spec, run, run.task.seq_len)
        is_realized = type(mixer).forward is Mixer.forward
        if is_realized:
            _check_decays(mixer, x, name)
        if mixer.causal and _reads_later_tokens(mixer, x):
            leak = f"The mixer {name} has causal=True, but its outputs depend on later tokens"
            if run.task.causal:
                raise InputError(f"{leak}, so on this task it would read its targets.")
            if is_realized:
                raise InputError(f"{leak}. Check its reshapes and its readout, or give it causal=False.")
            warnings.warn(f"{leak}. Give it causal=False, or mask the later tokens.", stacklevel=1)
        if spec.get("causal") is False and x.shape[1] > 1 and not _reads_later_tokens(mixer, x):
            fix = "Pass causal on to its operator, or add mixer.causal=true if it is meant to be one-way."
            warnings.warn(f"The mixer {name} was given causal=False, but reads no later tokens. {fix}", stacklevel=1)
        if not hasattr(mixer, "realize"):
            continue
        try:
            agrees = _realize_agrees(*_with_inputs(spec, run, min(run.task.seq_len, MAX_DENSE_LENGTH)))
        except Exception as error:  # training does not need `realize`, and the mixer may refuse a shorter input
            warnings.warn(f"Could not check the realize of {name}: {first_line(error)}", stacklevel=1)
            continue
        if not agrees:
            message = f"The realize of {name} does not give what its forward does, so it cannot be audited."
            warnings.warn(message, stacklevel=1)


def _check_decays(mixer: Any, x: Tensor, name: str) -> None:
    for op, _ in mixer.realize(x).branches.values():
        if isinstance(op, Recurrence) and op.log_decay.real.max() > 0:
            raise InputError(
                f"The log_decay of {name} is above 0, so its state would grow. Give the decay's logarithm."
            )


def _with_inputs(spec: Spec, run: Run, length: int) -> tuple[Mixer, Tensor]:
    options: dict[str, Any] = {**spec.options, "dim": run.config.model.dim, "seq_len": length}
    mixer = MIXERS.create(spec.name, **options).to(run.device).eval()
    return mixer, torch.randn(2, length, mixer.dim, device=run.device)


def _reads_later_tokens(mixer: Mixer, x: Tensor) -> bool:
    length, y = x.shape[1], _call(mixer, mixer, x)
    for cut in {length // 2, length - 1} - {0}:
        changed = torch.cat([x[:, :cut], torch.randn_like(x[:, cut:])], dim=1)
        if _differs(_call(mixer, mixer, changed)[:, :cut], y[:, :cut]):
            return True
    return False


def _realize_agrees(mixer: Mixer, x: Tensor) -> bool:
    return disagreement(_call(mixer, mixer.realize, x), _call(mixer, mixer, x)) is None


def _call(mixer: Mixer, method: Any, x: Tensor) -> Any:
    """Call `method` with the arguments that a block gives, and the same random numbers every time."""
    with global_seed(0, "trial"):
        return method(x.clone(), mask=None) if takes_mask(mixer) else method(x.clone())


def _differs(output: Tensor, expected: Tensor) -> bool:
    return bool((output - expected).abs().max() > ROUND_OFF * expected.abs().max())
