"""Trying a user's mixer once before training, for the two slips that give wrong figures and no error."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ess.metrics import as_operator
from zoo.mixers.base import Mixer, takes_mask
from zoo.mixers.registry import MIXERS
from zoo.settings.schema import RunConfig
from zoo.tasks import Task
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed

SHORT, LONGEST_DENSE = 64, 256
ROUND_OFF = 1e-3  # of the largest output; an FFT spreads some over the past


@torch.no_grad()
def check_users_mixers(config: RunConfig, task: Task) -> None:
    for spec in config.mixers:
        if MIXERS.is_built_in(name := spec["name"]):
            continue
        leaks = disagrees = False
        for length in (min(task.seq_len, SHORT), task.seq_len):  # it may take only the task's own, or need a GPU
            with global_seed(config.seed, "trial"), suppress(Exception):
                leaks, disagrees = _try(spec, config.model["dim"], length)
                break
        leak = f"The mixer {name} has causal=True, but its outputs depend on later tokens"
        if leaks and task.causal:
            raise InputError(f"{leak}, so on this task it would read its targets.")
        if leaks:
            warnings.warn(f"{leak}. Give it causal=False, or hide them.", stacklevel=1)
        if disagrees:
            warnings.warn(
                f"The realize of {name} does not give what its forward does, so its ESS is wrong.", stacklevel=1
            )


def _try(spec: dict[str, Any], dim: int, length: int) -> tuple[bool, bool]:
    """Whether it reads later tokens against its word, and whether `realize` disagrees with `forward`."""
    options: dict[str, Any] = spec | {"dim": dim, "seq_len": length}
    mixer = MIXERS.create(options.pop("name"), **options).eval()
    x, other = torch.randn(2, 2, length, dim)
    y = _call(mixer, mixer, x)
    cuts = {length // 2, length - 1} - {0} if mixer.causal else ()
    changed = {cut: _call(mixer, mixer, torch.cat([x[:, :cut], other[:, cut:]], dim=1)) for cut in cuts}
    leaks = any(_differs(output[:, :cut], y[:, :cut]) for cut, output in changed.items())
    if length <= LONGEST_DENSE:
        with suppress(Exception):  # the audit names a `realize` that is missing or fails
            found = _call(mixer, mixer.realize, x)
            mixed = {name: as_operator(op).dense() @ values for name, (op, values) in found.branches.items()}
            return leaks, _differs(found.readout(mixed), y)
    return leaks, False


def _call(mixer: Mixer, method: Any, x: Tensor) -> Any:
    """With the arguments that a block gives, and the same random numbers every time."""
    with global_seed(0, "trial"):
        return method(x.clone(), mask=None) if takes_mask(mixer) else method(x.clone())


def _differs(output: Tensor, expected: Tensor) -> bool:
    return bool((output - expected).abs().max() > ROUND_OFF * expected.abs().max())
