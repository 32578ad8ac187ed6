"""Define the residual block that every mixer sits in."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.mixers.base import Mixer, backend_of, takes, takes_mask, takes_no_mask
from zoo.mixers.decoding import Slot
from zoo.mixers.layers.fast_call import fast_call
from zoo.mixers.layers.masking import zero_padding
from zoo.mixers.layers.packing import per_sequence
from zoo.mixers.layers.short_conv import optional_short_conv
from zoo.models.mlp import MLP, Activation, MLPKind
from zoo.ops.shapes import as_bool_mask
from zoo.utils.errors import InputError, check_choice

NormKind = Literal["layer", "rms"]
NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
NORM_EPS = 1e-5


class Block(nn.Module):
    """A Block is pre-norm and residual: it computes `x + mixer(norm(x))`, and then `x + mlp(norm(x))`.

    Args:
        mixer: The sequence mixer.
        mlp: The channel mixer. `gated_block_diagonal` is that of M2-BERT and Orchid-BERT.
        mlp_ratio: The MLP's hidden width, as a multiple of `dim`.
        mlp_blocks: The blocks of a block-diagonal MLP.
        mlp_activation: GELU, or its approximation by tanh, which HyenaDNA has.
        norm: LayerNorm, or RMSNorm as in Mamba.
        short_conv: The taps of a depthwise convolution before the mixer, which gives any mixer the same local mixing.
        dropout: Dropout on each residual branch.
        drop_path: Stochastic depth: the chance that a sample skips a residual branch.
    """

    def __init__(
        self,
        mixer: Mixer,
        *,
        mlp: MLPKind = "dense",
        mlp_ratio: float = 2.0,
        mlp_blocks: int = 4,
        mlp_activation: Activation = "gelu",
        norm: NormKind = "layer",
        short_conv: int = 0,
        dropout: float = 0.0,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(mixer, Mixer):
            raise InputError(f"A mixer must be an instance of zoo.Mixer, not {type(mixer).__name__}.")
        for option, rate in (("dropout", dropout), ("drop_path", drop_path)):
            if not 0 <= rate < 1:
                raise InputError(f"{option} must be at least 0 and below 1, not {rate}.")
        check_choice("norm", norm, NormKind)
        self.mixer_norm = NORMS[norm](mixer.dim, eps=NORM_EPS)
        self.short_conv = optional_short_conv(mixer.dim, short_conv)
        if self.short_conv is not None and not mixer.causal:
            self.short_conv.past = short_conv // 2
        self.mixer = mixer
        self.takes_mask = takes_mask(mixer)
        self.mlp = None
        if mlp != "none":
            self.mlp_norm = NORMS[norm](mixer.dim, eps=NORM_EPS)
            self.mlp = MLP(mixer.dim, mlp, mlp_ratio, mlp_blocks, mlp_activation)
        self.drop = nn.Sequential(nn.Dropout(dropout))
        if drop_path:
            from timm.layers import DropPath

            self.drop.append(DropPath(drop_path))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        seq_idx: Tensor | None = None,
        slot: Slot | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Map (B, L, D) to (B, L, D), with zeros where `mask` is False.

        Other `inputs`, such as `context`, go to the mixer. `slot` is how `step` passes its state.
        """
        if slot is not None:
            return self._decode(x, as_bool_mask(x, mask), slot)
        if not self.takes_mask and (mask is not None or seq_idx is not None):
            raise takes_no_mask(self.mixer)
        mask = as_bool_mask(x, mask)
        if seq_idx is not None:
            if self.short_conv is not None or not takes(self.mixer, "seq_idx"):
                return per_sequence(partial(self.forward, **inputs), x, mask, seq_idx)
            inputs["seq_idx"] = seq_idx
        if self.takes_mask:
            inputs["mask"] = mask
        x = zero_padding(x, mask)  # NaN in the padding would reach the norm's gradients
        normed = fast_call(self.mixer_norm, x, self.backend)
        mixed = self.mixer(normed if self.short_conv is None else self.short_conv(normed, mask, self.backend), **inputs)
        if not isinstance(mixed, Tensor) or mixed.shape != x.shape:
            got = tuple(mixed.shape) if isinstance(mixed, Tensor) else f"a {type(mixed).__name__}"
            name = type(self.mixer).__name__
            raise InputError(f"{name} must return the shape of its input, {tuple(x.shape)}, not {got}.")
        return zero_padding(self._finish(x, mixed), mask)

    def step(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """Return the output for the next chunk and a new state, as the mixer's `step` does."""
        slot = Slot(state)
        if type(self).forward is not Block.forward:  # a subclass's own `forward` would not pass the slot on
            return self._decode(x, as_bool_mask(x, mask), slot), slot.state
        return self(x, mask, slot=slot), slot.state

    def _decode(self, x: Tensor, mask: Tensor | None, slot: Slot) -> Tensor:
        x, keywords = zero_padding(x, mask), {} if mask is None else {"mask": mask}  # a user's `step` may take none
        normed = fast_call(self.mixer_norm, x, self.backend)
        if self.short_conv is None:
            mixed, slot.state = self.mixer.step(normed, slot.state, **keywords)
        else:  # the state is the convolution's last inputs, and the mixer's own
            past, state = slot.state or (normed.new_zeros(len(x), self.short_conv.past, x.shape[2]), None)
            window = torch.cat([past, zero_padding(normed, mask)], dim=1)
            mixed, state = self.mixer.step(
                self.short_conv(window, None, self.backend)[:, past.shape[1] :], state, **keywords
            )
            slot.state = window[:, x.shape[1] :].clone(), state
        return zero_padding(self._finish(x, mixed), mask)

    def _finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.drop(mixed)
        if self.mlp is None:
            return x
        normed = fast_call(self.mlp_norm, x, self.backend)
        return x + self.drop(self.mlp(normed, self.backend) if isinstance(self.mlp, MLP) else self.mlp(normed))

    @property
    def backend(self) -> str:
        """Name the mixer's backend, which the norms and the MLP follow."""
        return backend_of(self.mixer)
