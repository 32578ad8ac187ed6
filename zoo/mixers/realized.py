"""Give masks and decoding to a mixer that defines only `realize`.

Both are fast if its features at a position depend on that position alone. A trial on a copy of the mixer finds out.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Convolution, Realization
from ess.operators import Operator
from ess.operators.ragged import spans
from zoo.mixers.decoding.state import Chunk, constant_taps
from zoo.mixers.layers.masking import masked_readout, zero_padding
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed

TRIAL_LENGTHS = (16, 128)  # the mixer's `seq_len` is clipped to these
NOISE, ROUND_OFF = 0.05, 1e-4


def with_masks(realize: Callable[..., Realization]) -> Callable[..., Realization]:
    """Return a `realize` that takes a mask, and that checks what the user's returns."""
    parameters = inspect.signature(realize).parameters

    @wraps(realize, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def masked(self: Any, x: Tensor, mask: Tensor | None = None, **others: Any) -> Realization:
        mask = self._check_input(x, mask)
        own = realize(self, zero_padding(x, mask), **({"mask": mask} if "mask" in parameters else {}), **others)
        _check(own, x, type(self).__name__)
        if mask is None:
            return own
        branches = {name: (op.masked(mask) if op.mask is None else op, v) for name, (op, v) in own.branches.items()}
        return masked_readout(Realization(branches, own.readout), mask)

    del masked.__wrapped__  # or `inspect` would show the signature without the mask
    return masked


def _check(realization: Any, x: Tensor, name: str) -> None:
    if not isinstance(realization, Realization):
        raise InputError(f"The realize of {name} must return an ess.Realization, not a {type(realization).__name__}.")
    for branch, (op, values) in realization.branches.items():
        if not isinstance(op, Operator):
            raise InputError(f"The branch {branch!r} of {name} must be (operator, values), as in (ess.Dense(T), v).")
        if values.ndim != 4 or values.shape[::2] != x.shape[:2] or op.groups not in (1, values.shape[1]):
            wanted = f"(batch, groups, length, channels), here ({len(x)}, groups, {x.shape[1]}, channels)"
            order = f"The operator's tensors are read with their axes in that order too, so it has {op.groups} groups."
            raise InputError(f"The values of {branch!r} in {name} must be {wanted}, not {tuple(values.shape)}. {order}")
        if op.length != x.shape[1]:
            fix = "Its tensors are (batch, groups, length, ...), and ess.Convolution takes length=."
            raise InputError(f"The operator of {branch!r} in {name} has length {op.length}, not {x.shape[1]}. {fix}")


def per_span(layer: Callable[[Tensor, Tensor], Tensor], x: Tensor, mask: Tensor) -> Tensor:
    """Apply `layer(x, mask)` to each sample without its padding. Samples with the same padding share a call."""
    bounds, y = torch.stack(spans(mask), dim=1).cpu(), torch.zeros_like(x)
    for start, stop in bounds.unique(dim=0).tolist():
        if start < stop:
            rows = (bounds == torch.tensor([start, stop])).all(1).nonzero()[:, 0].to(x.device)
            y[rows, start:stop] = layer(x[rows, start:stop], mask[rows, start:stop]).to(y.dtype)
    return y


def with_lasting_taps(mixer: Any, realization: Realization, x: Tensor, chunk: Chunk) -> Realization:
    """Give each convolution the same taps in every chunk, and enough for the tokens to come."""

    def taps(name: str, lags: int) -> Tensor:
        kernel = mixer.realize(x.new_zeros(1, lags, x.shape[2])).branches[name][0].weights
        return F.pad(kernel, (0, lags - kernel.shape[-1]))

    def lasting(name: str, op: Operator) -> Operator:
        if type(op) is not Convolution:
            return op
        own = copy.copy(op)
        own.weights = constant_taps(chunk, name, op.length, partial(taps, name))
        return own

    branches = {name: (lasting(name, op), values) for name, (op, values) in realization.branches.items()}
    return Realization(branches, realization.readout)


def passes(mixer: nn.Module, trial: Callable[[Any, Tensor], tuple[Tensor, Tensor]]) -> bool:
    """Test, once for each mixer, whether a trial gives two equal results.

    The copy's weights get noise, since an initialisation such as zeros could hide what training would bring out.
    """
    known = vars(mixer).setdefault("_trials", {})
    if trial.__name__ not in known:
        with (
            global_seed(0, "trial"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                other: Any = copy.deepcopy(mixer).to("cpu").float().eval()
                for module in other.modules():  # such as an audit's, which must not see the trial
                    module._forward_hooks.clear()
                    module._forward_pre_hooks.clear()
                for weight in other.parameters():
                    weight.add_(torch.randn_like(weight), alpha=NOISE)
                length = min(max(other.seq_len, TRIAL_LENGTHS[0]), TRIAL_LENGTHS[1])
                got, expected = trial(other, torch.randn(2, length, other.dim, device="cpu"))
                known[trial.__name__] = bool((got - expected).abs().max() <= ROUND_OFF * expected.abs().max())
            except Exception:  # the slow way then runs, and shows a real fault with its traceback
                known[trial.__name__] = False
    return known[trial.__name__]


# As `torch.compiler.assume_constant_result` does, which would import the compiler with every layer.
vars(passes)["_dynamo_marked_constant"] = True


def padding_trial(mixer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs for a batch with padding on both sides, and for the same tokens alone."""
    mask = torch.zeros_like(x[..., 0], dtype=torch.bool)
    mask[:, 3:-4] = True
    return mixer._realized(x, mask)[:, 3:-4], mixer._realized(x[:, 3:-4], None)
