"""Hash a model's weights, to identify them."""

import hashlib

import safetensors.torch
from torch import nn


def weights_digest(model: nn.Module) -> str:
    weights = {name: weight.cpu().contiguous().clone() for name, weight in model.state_dict().items()}
    return hashlib.sha256(safetensors.torch.save(weights)).hexdigest()[:16]
