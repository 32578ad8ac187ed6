"""Mixers and tasks written in plausible ways that the docs do not show."""

import numpy as np
import pytest
import torch
from torch import nn

import ess
import zoo
from tests.helpers import TINY, write_text
from zoo.mixers import Orchid
from zoo.models.heads import MeanHead
from zoo.settings.resolve import resolve
from zoo.training import api, microbatch
from zoo.training.preflight import check_users_mixers
from zoo.utils.errors import InputError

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
    assert api.evaluate_run(result.path, {})["test"] == result.test


def test_an_inherited_option_is_part_of_a_runs_identity():
    zoo.register_mixer("mine")(FixedOption)
    zoo.train(mixer="mine", out="run", **TINY)
    with pytest.raises(InputError, match=r"mixer\.residual is not set there and True here"):
        zoo.train(mixer={"name": "mine", "residual": True}, out="run", **TINY)


class Mean(zoo.Mixer):
    """`ahead` lets `forward` read later tokens, and `realized_ahead` does the same for `realize`."""

    def __init__(self, dim, seq_len, causal=True, ahead=0, realized_ahead=0):
        super().__init__(dim, seq_len, causal)
        self.ahead, self.realized_ahead = ahead, realized_ahead

    def forward(self, x):
        return torch.ones(x.shape[1], x.shape[1]).tril(self.ahead) @ x

    def realize(self, x):
        matrix = torch.ones(x.shape[1], x.shape[1]).tril(self.realized_ahead)
        return ess.Realization({"main": (matrix, x[:, None])}, lambda mixed: mixed["main"][:, 0])


def test_a_mixer_that_reads_its_targets_is_refused(in_tmp):
    zoo.register_mixer("mean")(Mean)
    text = {"name": "lm", "path": write_text(in_tmp / "text.txt", lines=300), "length": 100}
    with pytest.raises(InputError, match="would read its targets"):
        zoo.train(mixer={"name": "mean", "ahead": 1, "realized_ahead": 1}, task=text, trainer="quick")
    assert not (in_tmp / "runs").exists()


@pytest.mark.parametrize(
    ("options", "complaints"),
    [
        ({}, []),
        ({"causal": False, "ahead": 1, "realized_ahead": 1}, []),
        ({"ahead": 1, "realized_ahead": 1}, ["depend on later tokens"]),
        ({"realized_ahead": 1}, ["ESS is wrong"]),
    ],
)
def test_a_mixer_that_breaks_its_word_is_warned_of(options, complaints, recwarn):
    zoo.register_mixer("mean")(Mean)
    zoo.train(mixer={"name": "mean", **options}, **TINY)
    said = [str(warning.message) for warning in recwarn if "mean" in str(warning.message)]
    assert all(complaint in message for complaint, message in zip(complaints, said, strict=True))


def test_a_mixer_that_needs_a_gpu_is_not_stopped_by_the_trials_on_the_cpu(monkeypatch):
    @zoo.register_mixer("kernel")
    class Kernel(zoo.Mixer):
        def forward(self, x):
            raise RuntimeError("Expected x.is_cuda")

    config = resolve({"mixer": "kernel", **TINY})
    task = config.create_task()
    check_users_mixers(config, task)
    with pytest.raises(RuntimeError, match="is_cuda"):
        microbatch.choose_micro_batch_size(config, task, torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))
    assert microbatch.choose_micro_batch_size(config, task, torch.device("cuda")) == config.trainer.batch_size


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
    assert api.evaluate_run(result.path, {})["test"] == result.test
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
