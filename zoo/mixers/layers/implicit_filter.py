"""Implement Hyena's implicit filter, which Orchid and M2 share.

    t = n / (seq_len − 1)
    h[n] = (exp(−δ t) + shift) ⊙ MLP([t, cos(2π f n / seq_len), −sin(2π f n / seq_len)])

The MLP has three hidden layers with `sin(ω ⊙ ·)`, and `δ` is spread evenly over the channels.
Stretched by `s`, the taps are `h[n / s] / s`: the same shape over `s` times the length, with the same sum.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ess import Convolution
from zoo.mixers.decoding.state import Chunk, constant_taps
from zoo.mixers.layers.band_filter import BandFilter
from zoo.mixers.layers.fast_call import fast_call
from zoo.mixers.layers.full_precision import FullPrecision, full_precision_dtype
from zoo.ops.activation.api import sine
from zoo.ops.constants import device_constant
from zoo.ops.dispatch.choice import is_traced, needs_reference
from zoo.ops.precision import no_autocast, working_dtype
from zoo.utils.errors import InputError, check_choice, check_positive

FilterKind = Literal["implicit", "bands"]
DECAY = (3.07, 15.35)  # the authors' window: down to 1% at 1.5 and at 0.3 of seq_len
MAX_KEPT_NUMBERS = 2**19  # in a window that is computed once for its length


@dataclass(frozen=True)
class FilterOptions:
    width: int
    features: int
    frequency: float
    decay: tuple[float, float]
    stretch: float = 1.0
    kind: FilterKind = "implicit"
    shift: float = 0.0
    positions: int | None = None
    period: float | None = None

    def __post_init__(self) -> None:
        check_positive(filter_width=self.width, filter_frequency=self.frequency, filter_stretch=self.stretch)
        check_choice("filter_kind", self.kind, FilterKind)
        if self.features < 3 or self.features % 2 == 0:
            raise InputError(f"filter_features must be odd and at least 3, not {self.features}.")
        if len(self.decay) != 2 or not min(self.decay) >= 0:
            raise InputError(f"filter_decay must be two rates of at least 0, not {self.decay}.")
        check_positive(filter_positions=self.positions)
        if self.period is not None and (not self.period > 2 or self.kind == "bands" or self.positions):
            raise InputError(
                "filter_period must be above 2, and cannot be combined with filter_kind=bands or filter_positions."
            )
        if not self.shift >= 0:
            raise InputError(f"filter_shift must be at least 0, not {self.shift}.")
        if self.kind == "bands" and (self.shift or self.positions):
            raise InputError(
                "filter_shift and filter_positions apply only to filter_kind=implicit. Leave them out with bands."
            )
        if self.positions and self.stretch != 1:
            raise InputError("A filter with filter_positions is stored lag by lag, so it takes no filter_stretch.")
        object.__setattr__(self, "decay", tuple(self.decay))  # a config gives a list, which has no hash

    def build(self, dim: int, seq_len: int) -> "ImplicitFilter | BandFilter":
        if self.kind == "bands":
            return BandFilter(dim, seq_len, self.stretch)
        return (StoredFilter if self.positions else ImplicitFilter)(dim, seq_len, self)

    def reset_skip(self, skip: Tensor) -> None:
        """Initialise the skip weight `β`. With band filters it starts at 0, since a skip passes every frequency."""
        nn.init.normal_(skip, std=0 if self.kind == "bands" else 1)


class FilterLinear(nn.Linear):
    """This linear layer computes in its input's dtype, since FSDP may hand it rounded weights.

    Dynamic quantisation skips it.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def _features_and_window(
    device: torch.device, length: int, seq_len: int, dim: int, options: FilterOptions, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the MLP's input, (L, features), and the factor on its output, (L, D)."""
    bands = options.features // 2
    n = torch.arange(length, dtype=dtype, device=device)[:, None] / options.stretch
    t = n / max(seq_len - 1, 1)
    angle = n * (2 * math.pi / seq_len) * torch.linspace(1e-4, bands - 1, bands, dtype=dtype, device=device)
    rates = torch.linspace(*options.decay, dim, dtype=dtype, device=device)
    window = (torch.exp(-rates * t) + options.shift) / options.stretch
    if options.period:  # the MLP is too smooth to learn so short a period
        carrier = 2 * torch.cos((n + 0.5) % options.period * (2 * math.pi / options.period))
        window = window * carrier.where(torch.arange(dim, device=device) % 2 == 0, 1)
    return torch.cat([t, angle.cos(), -angle.sin()], dim=-1), window


_kept_features_and_window = device_constant(_features_and_window)


class ImplicitFilter(FullPrecision):
    def __init__(self, dim: int, seq_len: int, options: FilterOptions) -> None:
        super().__init__()
        self.dim, self.seq_len, self.options = dim, seq_len, options
        inputs, dtype = (options.features, options.width, options.width), full_precision_dtype()
        self.hidden = nn.ModuleList(FilterLinear(size, options.width, dtype=dtype) for size in inputs)
        self.frequency = nn.Parameter(torch.empty(options.width, dtype=dtype))  # ω
        self.out = FilterLinear(options.width, dim, bias=False, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.frequency, self.options.frequency)

    def forward(self, length: int, backend: str = "auto") -> Tensor:
        """Return the taps, (D, L), in at least float32, since half precision cannot tell positions apart."""
        dtype, device = working_dtype(self.frequency), self.frequency.device
        h, window = self._inputs(length, device, dtype)
        h = h.clone()  # a hook may change its input in place
        with no_autocast(device):
            for layer in self.hidden:
                h = sine(fast_call(layer, h, backend), self.frequency, backend)
            return (fast_call(self.out, h, backend) * window).T  # the same memory layout as the signal

    def _inputs(self, length: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the features, (L, features), and the window, (L, D)."""
        is_kept = not is_traced(self.frequency) and not needs_reference() and length * self.dim <= MAX_KEPT_NUMBERS
        constants = _kept_features_and_window if is_kept else _features_and_window
        return constants(device, length, self.seq_len, self.dim, self.options, dtype)

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters()}


class StoredFilter(ImplicitFilter):
    """This implicit filter stores its features, `t` and `δ` as tables among its weights. They are not trained."""

    def __init__(self, dim: int, seq_len: int, options: FilterOptions) -> None:
        super().__init__(dim, seq_len, options)
        assert options.positions is not None
        self.features, self.times, self.rates = (  # not buffers, which a cast to half precision would round
            nn.Parameter(self.frequency.new_empty(shape), requires_grad=False)
            for shape in ((options.positions, options.features), (options.positions, 1), (dim,))
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "rates"):  # the base's constructor calls this before the tables exist
            device, dtype = self.rates.device, working_dtype(self.rates)
            features, _ = _features_and_window(device, len(self.times), self.seq_len, 1, self.options, dtype)
            self.features.copy_(features)
            self.times.copy_(features[:, :1])
            self.rates.copy_(torch.linspace(*self.options.decay, self.dim, dtype=dtype, device=device))

    def _inputs(self, length: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        lags = torch.arange(length, device=device)
        rows = lags.clamp(max=len(self.times) - 1)
        window = torch.exp(-self.rates.to(dtype) * self.times[rows].to(dtype)) + self.options.shift
        return self.features[rows].to(dtype), window * (lags == rows)[:, None]


class LongConv(nn.Module):
    """A LongConv builds the operator `h ∗ z + β ⊙ z`.

    Where it is not causal, a second filter gives the taps from lag −1 on.
    """

    def __init__(self, dim: int, seq_len: int, options: FilterOptions, *, causal: bool) -> None:
        super().__init__()
        self.options = options
        self.past = options.build(dim, seq_len)
        self.future = None if causal else options.build(dim, seq_len)
        self.skip = nn.Parameter(torch.empty(dim))  # β
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.options.reset_skip(self.skip)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        chunk: Chunk | None,
        backend: str,
        *,
        pre_gate: Tensor | None = None,
        post_gate: Tensor | None = None,
    ) -> Convolution:
        """Return the operator for inputs like `x`. All tensors are (B, L, D)."""
        batch, length, _ = x.shape
        return Convolution(
            constant_taps(chunk, self, length, lambda lags: self.taps(lags, backend)),
            mode="causal" if self.future is None else "bidirectional",
            pre_gate=None if pre_gate is None else pre_gate.mT,
            post_gate=None if post_gate is None else post_gate.mT,
            mask=mask,
            length=length,
            batch=batch,
        )

    def taps(self, lags: int, backend: str) -> Tensor:
        """Return the kernel, (1, D, ·), with the skip term at lag 0."""
        past = self.past(lags, backend).T  # (lags, D)
        taps = [past[:1] + self.skip, past[1:]]
        if self.future is not None:
            taps.insert(0, self.future(lags, backend).T[:-1].flip(0))
        return torch.cat(taps).T[None]
