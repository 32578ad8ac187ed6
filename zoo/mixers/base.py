"""The contract that every mixer keeps."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Realization
from zoo.mixers.decoding import Cache, advance
from zoo.mixers.execute import apply_operator
from zoo.mixers.layers.masking import check_mask, masked_readout, zero_padding
from zoo.ops.dispatch.op import Backend
from zoo.ops.precision import is_autocast
from zoo.utils.errors import InputError, check_choice, check_positive

SEQ_LEN = 1024


class Mixer(nn.Module):
    """The base of all mixers. A subclass needs only `forward(x)`, from (B, L, D) to (B, L, D).

    To serve padded batches, `forward` also takes `mask`: (B, L) bool, True on real tokens.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual length. It is no limit, and sets only the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
    """

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True) -> None:
        super().__init__()
        check_positive(dim=dim, seq_len=seq_len)
        self.dim, self.seq_len, self.causal = dim, seq_len, causal

    def step(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The output for the next chunk of a sequence, (B, n, D), and a new state. The first state is None.

        This default keeps every input and runs `forward` on them all.
        """
        self._check_step(x, state)
        inputs = x if state is None else torch.cat([state.conv_inputs, x], dim=1)
        y = self(inputs, mask=None) if takes_mask(self) else self(inputs)
        return y[:, -x.shape[1] :], Cache(type(self).__name__, inputs.shape[1], inputs.clone(), {})

    def _check_step(self, x: Tensor, state: Any) -> None:
        name = type(self).__name__
        if not self.causal:
            raise InputError(f"step needs causal=True, and this {name} reads later tokens.")
        self._check_input(x, None)
        if state is None:
            return
        if not isinstance(state, Cache) or state.conv_inputs.shape[::2] != x.shape[::2]:
            raise InputError(f"state must be None, or what step last returned for this batch of {len(x)}.")
        if state.mixer_type != name:
            raise InputError(f"This state comes from {state.mixer_type}, and {name} cannot go on from it.")

    def _check_input(self, x: Tensor, mask: Tensor | None) -> None:
        if x.ndim != 3 or x.shape[2] != self.dim or x.shape[1] == 0 or x.shape[0] == 0:
            raise InputError(f"x must be (batch, length, {self.dim}) and not empty, not {tuple(x.shape)}.")
        check_mask(x, mask)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, seq_len={self.seq_len}, causal={self.causal}"


class StructuredMixer(Mixer, ABC):
    """A mixer that describes its operators, which gives it `forward`, masks, `step` and an audit."""

    _is_redescribed = False

    def __init_subclass__(cls, **options: Any) -> None:
        """A parent's fused `_forward` would ignore a subclass's own operators, so `forward` then applies those."""
        super().__init_subclass__(**options)
        if {"_forward", "_featurize", "realize"} & set(vars(cls)):
            cls._is_redescribed = "_forward" not in vars(cls)

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True, backend: Backend = "auto") -> None:
        super().__init__(dim, seq_len, causal)
        check_choice("backend", backend, Backend)
        self.backend = backend

    @abstractmethod
    def _featurize(self, x: Tensor, mask: Tensor | None, start: int = 0) -> Realization:
        """`x` is zero where masked. The operators take the mask, and drop those values themselves.

        `start` is the position of `x` in a sequence that is being decoded.
        """

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """What the operators compute, at the real positions. `x` is zero where masked.

        A mixer overrides this to fuse their gates into its ops. The contract test holds the two equal.
        """
        return self._mix(self._featurize(x, mask))

    def _entries_kept(self, state_size: int) -> dict[str, Any]:
        """For each weight whose shape depends on the state size, the index of what a smaller state starts from."""
        return {}

    def realize(self, x: Tensor, mask: Tensor | None = None) -> Realization:
        """The operators, values and readout that make up `forward`."""
        self._check_input(x, mask)
        return masked_readout(self._featurize(zero_padding(x, mask), mask), mask)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, L, D) -> (B, L, D), zero where `mask` is False."""
        if self._is_redescribed:
            return self._mix(self.realize(x, mask))
        self._check_input(x, mask)
        return zero_padding(self._forward(zero_padding(x, mask), mask), mask)

    def step(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The output for the next chunk of a sequence, (B, n, D), and a new state. The first state is None."""
        if type(self).forward is not StructuredMixer.forward and type(self).step is StructuredMixer.step:
            return super().step(x, state)  # the operators do not describe a subclass's own `forward`
        self._check_step(x, state)
        mixer_type, position, conv_inputs, states = state or Cache(type(self).__name__, 0, x[:, :0], {})
        inputs, old = torch.cat([conv_inputs, x], dim=1), conv_inputs.shape[1]
        realization, mixed, states = self._featurize(inputs, None, position - old), {}, dict(states)
        for name, (op, values) in realization.branches.items():
            y, states[name] = advance(op, values[:, :, old:], old, states.get(name), self.backend)
            mixed[name] = F.pad(y, (0, 0, old, 0))  # the readout takes every position of its operator
        reach = sum((m.kernel_size[0] - 1) * m.dilation[0] for m in self.modules() if isinstance(m, nn.Conv1d))
        conv_inputs = inputs[:, max(inputs.shape[1] - reach, 0) :].clone()
        return realization.readout(mixed)[:, old:], Cache(mixer_type, position + x.shape[1], conv_inputs, states)

    def _mix(self, realization: Realization) -> Tensor:
        branches = realization.branches.items()
        return realization.readout({name: apply_operator(*branch, self.backend) for name, branch in branches})


def takes_mask(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return "mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def per_channel(x: Tensor) -> Tensor:
    """(B, L, D) as the values of D operators, (B, D, L, 1)."""
    return x.mT[..., None]


def join_channels(*branches: Tensor) -> Tensor:
    """The sum of the branches, each (B, D, L, 1), as (B, L, D)."""
    first, *others = (branch.squeeze(-1).mT for branch in branches)
    return sum(others, first)


def project(linear: nn.Linear, x: Tensor) -> Tensor:
    """Apply a projection to the result of an operator, which may have a wider dtype."""
    return linear(x if is_autocast(x.device) else x.to(linear.weight.dtype))
