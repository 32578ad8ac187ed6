"""Initialise a mixer's weights from the attention that it replaces.

The mixer copies attention's projections where it has matching ones. Its gates start open, its short convolution as the
identity and its filters small, so at first each token mostly passes its own value on.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zoo.conversion.teacher import Projection, Projections
from zoo.mixers import Mixer
from zoo.mixers.attention import Attention
from zoo.mixers.base import call_with_mask
from zoo.mixers.gated_deltanet import GatedDeltaNet
from zoo.mixers.gla import GLA
from zoo.mixers.hyena import Hyena
from zoo.mixers.layers.implicit_filter import ImplicitFilter
from zoo.mixers.layers.short_conv import ShortConv
from zoo.mixers.m2 import M2
from zoo.mixers.orchid.causal import CausalOrchid
from zoo.mixers.orchid.mixer import Orchid
from zoo.mixers.performer import Performer
from zoo.settings.options import mixer_parameters
from zoo.settings.schema import Spec

# Attention in a pretrained model looks at neighbours above all, whatever the length.
DEFAULTS = {"seq_len": 32, "filter_decay": (0.5, 8.0), "filter_frequency": 1.0, "conditioning_scale": 0.1}
SMALL, OWN_SHARE = 0.1, 0.2  # the factor on random weights, and the share of a token's own value


def mixer_spec(given: Mapping[str, Any], heads: int, causal: bool) -> Spec:
    """Return the mixer's spec, with the defaults for a conversion wherever the user gave no option."""
    parameters = mixer_parameters(given["name"])
    defaults = DEFAULTS | {"heads": heads, "causal": causal}
    if "short_conv" in parameters and parameters["short_conv"].default == 0:
        defaults["short_conv"] = 3
    return Spec.checked("mixer", {key: value for key, value in defaults.items() if key in parameters} | dict(given))


@torch.no_grad()
def start_from(mixer: Mixer, attention: Projections, x: Tensor, y: Tensor) -> None:
    """Set the mixer's weights. `x` and `y` are an input of the attention and its output."""
    if not type(mixer).__module__.startswith("zoo."):  # the meaning of a user's weights is not known
        _match_scale(mixer, x, y)
        return
    for name, part in mixer.named_modules():
        if isinstance(part, ShortConv) and "." not in name:
            part.weight.zero_()[..., part.past] = 1
            nn.init.zeros_(part.get_parameter("bias"))
        if isinstance(part, ImplicitFilter):
            part.out.weight *= SMALL
        if isinstance(skip := getattr(part, "skip", None), Tensor):
            skip.fill_(0 if "residual" in name else OWN_SHARE)
    if len(attention.value.weight) != mixer.dim:  # heads that are wider or narrower than the model
        _match_scale(mixer, x, y)
    elif isinstance(mixer, Orchid | CausalOrchid | Hyena | M2):
        mixer.in_proj.weight *= SMALL
        nn.init.ones_(mixer.in_proj.bias)
        _copy(mixer.in_proj, attention.value, first_row=-mixer.dim)
        _copy(mixer.out_proj, attention.output)
    elif isinstance(mixer, GLA | GatedDeltaNet | Attention | Performer):
        _start_linear_attention(mixer, attention, x)
        _match_scale(mixer, x, y)
    else:
        _match_scale(mixer, x, y)


def _start_linear_attention(mixer: Any, attention: Projections, x: Tensor) -> None:
    if len(mixer.in_proj.weight) == 3 * mixer.dim:
        _copy(mixer.in_proj, attention.query)
        _copy(mixer.in_proj, attention.key, first_row=mixer.dim)
    _copy(mixer.in_proj, attention.value, first_row=-mixer.dim)
    _copy(mixer.out_proj, attention.output)
    if gate := getattr(mixer, "out_gate", None):  # it may have no bias, so it reads the inputs' mean
        mean = x.flatten(0, 1).mean(0)
        gate.weight.mul_(SMALL).add_(mean / mean.square().sum())


def _copy(linear: Any, projection: Projection, first_row: int = 0) -> None:
    rows = torch.arange(len(projection.weight), device=linear.weight.device) + first_row
    linear.weight[rows] = projection.weight
    if linear.bias is not None:
        linear.bias[rows] = projection.bias


def _match_scale(mixer: Mixer, x: Tensor, y: Tensor) -> None:
    """Scale the last projection, so that the mixer's outputs vary half as much as those of the attention."""
    if isinstance(last := getattr(mixer, "out_proj", None), nn.Linear):
        own = call_with_mask(mixer, x, None).std((0, 1)).mean()
        last.weight *= (y.std((0, 1)).mean() / (2 * own)).nan_to_num(1, posinf=1)
