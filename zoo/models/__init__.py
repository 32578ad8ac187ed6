"""Provide one block and one backbone for every mixer, and the encoders and heads around them."""

from zoo.models.backbone import Backbone
from zoo.models.block import Block

__all__ = ["Backbone", "Block"]
