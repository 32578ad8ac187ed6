from copy import deepcopy

import torch
from torch import nn

from zoo.settings.schema import TrainerOptions
from zoo.training.muon import hidden_matrices
from zoo.training.optimizer import build_optimizer


def test_hidden_matrices_follow_torchs_muon_and_the_rest_adamw():
    parts = {"tokens": nn.Embedding(20, 24), "hidden": nn.Linear(24, 40), "head": nn.Linear(40, 20)}
    ours = nn.ModuleDict(parts)
    theirs, start = deepcopy(ours), deepcopy(ours)
    matrix = theirs["hidden"].weight
    others = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in theirs.parameters() if p is not matrix]
    optimizers = [
        build_optimizer(ours, TrainerOptions(optimizer="muon", lr=0.01, weight_decay=0.5))[0],
        torch.optim.Muon([matrix], lr=0.01, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.01, betas=(0.9, 0.98)),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        tolerance = 0.03 if other is matrix else 1e-4  # torch's Muon works in bfloat16
        assert (one - other).norm() < tolerance * (other - first).norm()


def test_every_kind_of_dense_layer_is_a_hidden_matrix():
    from transformers.pytorch_utils import Conv1D

    hidden = [nn.Linear(40, 24), nn.Conv2d(3, 16, 3), Conv1D(24, 24)]
    model = nn.ModuleList([*hidden, nn.Linear(8, 40), nn.Conv1d(32, 32, 3, groups=32), nn.Embedding(20, 24)])
    found = hidden_matrices(model, [layer.weight for layer in model])
    assert list(map(id, found)) == [id(layer.weight) for layer in hidden]
