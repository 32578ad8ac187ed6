"""Provide the mixers: layers that mix along the sequence, (B, L, D) -> (B, L, D).

Shapes: B batch, L length, D width, H heads, N state size, G operators, P channels per operator.
"""

from zoo.mixers.attention import Attention
from zoo.mixers.base import Mixer
from zoo.mixers.ckconv import CKConv
from zoo.mixers.gated_deltanet import GatedDeltaNet
from zoo.mixers.gla import GLA
from zoo.mixers.hyena import Hyena
from zoo.mixers.identity import Identity  # noqa: F401 (importing registers it)
from zoo.mixers.liquid_s4 import LiquidS4
from zoo.mixers.m2 import M2
from zoo.mixers.mamba import Mamba
from zoo.mixers.mamba2 import Mamba2
from zoo.mixers.mamba3 import Mamba3
from zoo.mixers.orchid import CausalOrchid, Orchid, Orchid2d
from zoo.mixers.performer import Performer
from zoo.mixers.registry import create_mixer, list_mixers, register_mixer
from zoo.mixers.s4d import S4D

__all__ = [
    "GLA",
    "M2",
    "S4D",
    "Attention",
    "CKConv",
    "CausalOrchid",
    "GatedDeltaNet",
    "Hyena",
    "LiquidS4",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "Mixer",
    "Orchid",
    "Orchid2d",
    "Performer",
    "create_mixer",
    "list_mixers",
    "register_mixer",
]
