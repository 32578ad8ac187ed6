"""Mixers and tasks written in plausible ways that the docs do not show."""

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from tests.helpers import TINY
from zoo.errors import InputError
from zoo.mixers import Orchid
from zoo.models.heads import MeanHead
from zoo.training import api

pytestmark = pytest.mark.usefixtures("own_registries", "in_tmp")


class FixedOption(Orchid):
    def __init__(self, dim, seq_len, **options):
        super().__init__(dim, seq_len, transform="dft", **options)


class Untidy(zoo.Mixer):
    """No default direction, a required mask, a fixed length, and tensors of every odd kind."""

    def __init__(self, dim, seq_len, causal):
        super().__init__(dim, seq_len, causal)
        self.features = torch.from_numpy(np.random.randn(dim, dim)).float() * torch.rand(())
        self.order = nn.Parameter(torch.randperm(dim), requires_grad=False)
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x, mask):
        self.cache = torch.ones(x.shape[1], 1)
        return (self.cache * x.unflatten(1, (-1, 100)).cumsum(2).flatten(1, 2) @ self.features)[..., self.order]


@pytest.mark.parametrize("mixer", [FixedOption, Untidy])
def test_a_mixer_trains_and_opens_as_it_was(mixer):
    zoo.register_mixer("mine")(mixer)
    result = zoo.train(mixer="mine", **TINY | {"task.length": 298})
    assert api.evaluate(result.path, {})["test"] == result.test


def test_an_inherited_option_is_part_of_a_runs_identity():
    zoo.register_mixer("mine")(FixedOption)
    zoo.train(mixer="mine", out="run", **TINY)
    with pytest.raises(InputError, match=r"mixer\.residual is not set there and True here"):
        zoo.train(mixer={"name": "mine", "residual": True}, out="run", **TINY)


class Sign(zoo.Task):
    """Global generators, NumPy labels, sizes found in the data, and one score for two classes."""

    def __init__(self, first_class: int = 0):
        self.seq_len, self.first_class = 3, first_class

    def load(self, seed):
        inputs = torch.from_numpy(np.random.randn(300, 3, 2)).float()[torch.randperm(300)]
        targets = (inputs.sum((1, 2)) > 0).long() + self.first_class
        self.width, self.labels = inputs.shape[-1], list(np.unique(targets))
        pairs = zip(inputs.chunk(3), targets.chunk(3), strict=True)
        return dict(zip(("train", "validation", "test"), pairs, strict=True))

    def encoder(self, dim):
        return nn.Linear(self.width, dim)

    def head(self, dim):
        return MeanHead(dim, 1)

    def guessing(self, inputs, targets):
        return (targets == 0).float().mean()


def test_a_task_trains_and_opens_as_it_was():
    zoo.register_task("sign")(Sign)
    result = zoo.train(mixer="identity", task="sign", model={"dim": 8}, trainer={"max_steps": 80})
    assert result.test["accuracy"] > 0.8 > result.test["guessing"]
    assert api.evaluate(result.path, {})["test"] == result.test
    assert zoo.load(result.path).labels == ["0", "1"]
    with pytest.raises(InputError, match="has the target 2, but its head has the classes 0 to 1"):
        zoo.train(mixer="identity", task={"name": "sign", "first_class": 1})


def test_a_synthetic_task_needs_only_sample():
    @zoo.register_task("copy")
    class Copy(zoo.SyntheticTask):
        def sample(self, count, generator):
            tokens = torch.randint(self.vocab, (count, self.seq_len), generator=generator)
            return tokens, tokens

    with pytest.raises(InputError, match=r"Add task\.vocab=VALUE"):
        zoo.train(task="copy")
    result = zoo.train(mixer="identity", task={"name": "copy", "vocab": 9, "seq_len": 8}, trainer={"max_steps": 10})
    assert result.test["accuracy"] == 1
