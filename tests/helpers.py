"""Relative comparisons, mixer variants and small data sets that several test files share."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zoo
from zoo.data.loader import TrainingBatches
from zoo.ops.precision import upcast
from zoo.tasks.base import load_splits

ROOT = Path(__file__).parent.parent
SIX = ["orchid", "hyena", "m2", "gla", "mamba", "attention"]
BASELINES = ["mamba2", "retnet", "s4d", "ckconv", "performer"]
TINY = {
    "task.length": 16,
    "task.validation_examples": 32,
    "task.test_examples": 32,
    "model.dim": 16,
    "trainer.max_steps": 4,
    "trainer.batch_size": 8,
}

OPTIONS = {
    "orchid": [
        {"transform": "dft", "residual": True},
        {"conditioning": "type2", "sigma": "tanh", "residual": True},
        {"conditioning": "type2", "transform": "dft", "conditioning_padding": "circular"},
        {"conditioning": "none"},
        {"filter_kind": "bands", "conditioning_scale": 0.1},
    ],
    "causal_orchid": [{"min_prefix": 1}, {"min_prefix": 3, "conditioning_taps": 4}],
    "hyena": [{"order": 1}, {"order": 3}, {"order": 4, "causal": False}],
    "gla": [{"gate": "scalar", "short_conv": 3}, {"gate": "s6", "state_size": 3, "causal": False}],
    "gated_deltanet": [
        {"gate": "none", "short_conv": 0},
        {"gate": "vector", "state_size": 3},
        {"allow_neg_eigval": True},
    ],
    "liquid_s4": [{"state_size": 4, "degree": 3, "short_conv": 3}, {"state_size": 4, "degree": 1}],
    "mamba3": [{"state_size": 7, "heads": 2, "short_conv": 3}],
    "mamba2": [{"groups": 2, "state_size": 3}],
    "retnet": [{"state_size": 3, "short_conv": 3}],
    "s4d": [{"state_size": 4, "short_conv": 3}],
    "attention": [{"window": 5, "short_conv": 3}, {"window": 3, "causal": False, "rotary": False}],
}


def _variants():
    for name in zoo.list_mixers():
        other_direction = [] if "orchid" in name else [{"causal": name == "m2"}]
        for options in [{}, *other_direction, *OPTIONS.get(name, [])]:
            yield "-".join([name, *(f"{key}={value}" for key, value in options.items())]), (name, options)


VARIANTS = dict(_variants())


def build(variant, dim=8, seq_len=16):
    name, options = VARIANTS[variant]
    return zoo.create_mixer(name, dim=dim, seq_len=seq_len, **options).double()


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def randn(*shape, **options):
    return torch.randn(*shape, **{"dtype": torch.float64} | options)


def assert_near(got, expected, tolerance=1e-9):
    """By relative error. The expected value must not be zero, which zeros would match."""
    assert got.shape == expected.shape
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, expected = got.detach().to("cpu", wide), expected.detach().to("cpu", wide)
    assert expected.norm() > 0
    assert (got - expected).norm() / expected.norm() < tolerance


def assert_near_with_grads(got, expected, leaves, expected_leaves=None, tolerance=1e-9):
    assert_near(got, expected, tolerance)
    dy = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, expected_leaves or leaves, dy, retain_graph=True, materialize_grads=True)
    grads = torch.autograd.grad(got, leaves, dy.to(got.dtype), materialize_grads=True)
    largest = max(grad.norm() for grad in wanted)
    for grad, expected_grad in zip(grads, wanted, strict=True):
        if expected_grad.norm() > 1e-6 * largest:
            assert_near(grad, expected_grad, tolerance)
        else:  # zero by symmetry, as for a bias under a softmax
            assert (grad.to(expected_grad.device) - expected_grad).norm() < tolerance * largest


TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def check_kernel(op, tensors):
    """`op(*tensors, backend="triton")` against the reference in float64: each output, and each gradient."""
    low = [None if t is None else t.detach().requires_grad_() for t in tensors]
    exact = [None if t is None else upcast(t.detach(), torch.float64).requires_grad_() for t in tensors]
    got, expected = tree_leaves(op(*low, backend="triton")), tree_leaves(op(*exact, backend="reference"))
    tolerance = TOLERANCES[low[0].dtype]
    assert got[0].dtype == low[0].dtype or got[0].is_complex()
    for y, wanted in zip(got, expected, strict=True):
        assert_near(y, wanted, tolerance)
    joined = (torch.cat([y.flatten() for y in outputs]) for outputs in (got, expected))
    assert_near_with_grads(*joined, *([t for t in group if t is not None] for group in (low, exact)), tolerance)


class Watch(TorchDispatchMode):
    """Notes the ops that run, those that would make the host wait for a GPU, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.syncs, self.largest = [], [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, result = op.overloadpacket.__name__, op(*args, **(kwargs or {}))
        self.names.append(name)
        if name.startswith(("index", "_index")) and name != "index_select":
            waits = any(isinstance(t, torch.Tensor) and t.dtype == torch.bool for t in tree_leaves(args[1:2]))
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if waits:
            self.syncs.append(name)
        sizes = [t.untyped_storage().nbytes() // t.element_size() for t in tree_leaves(result) if torch.is_tensor(t)]
        self.largest = max([self.largest, *sizes])
        return result


def tone(pitch, seconds=1.0, rate=16_000):
    t = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * pitch * t) * np.sin(np.pi * t / seconds)


def write_clips(root, speakers=10):
    import soundfile  # tests/gpu runs without it

    for word, pitch in (("low", 300), ("high", 2000)):
        (root / word).mkdir(parents=True)
        for speaker in range(speakers):
            soundfile.write(root / word / f"s{speaker}_nohash_0.wav", tone(pitch + 7 * speaker), 16_000)
    return root


def write_images(root, count=10):
    rng = np.random.default_rng(0)
    for channel, colour in enumerate(("red", "green")):
        (root / colour).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (32, 32, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(root / colour / f"{number}.png")
    return root


WORDS = ["orchid", "hyena", "mamba", "café", "remembers", "forgets", "quickly", "nothing"]


def write_text(file, lines=150):
    rng = np.random.default_rng(0)
    file.write_text("".join(" ".join(rng.choice(WORDS, 5)) + "\n" for _ in range(lines)), encoding="utf-8")
    return file


def write_tokenizer(file):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *WORDS])}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(file))
    return file


def held_out(task, name, seed=0):
    """The inputs and the targets of a whole split."""
    return load_splits(task, seed)[name].whole()[:2]


def training_batches(task, size, seed=0):
    return TrainingBatches(load_splits(task, seed)["train"], task.augment, seed, size)


# A plugin whose data comes from a file that it does not declare.
LEVEL = """
import pathlib, torch, zoo

@zoo.register_task("level")
class Level(zoo.Task):
    seq_len, causal = 4, False

    def load(self, seed):
        level = float(pathlib.Path("level.txt").read_text())
        return dict.fromkeys(("train", "validation", "test"), (torch.rand(8, 4, 1), torch.full((8,), level)))

    def encoder(self, dim):
        return torch.nn.Linear(1, dim)

    def head(self, dim):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4 * dim, 1))

    def read(self, file):
        return torch.ones(4, 1)
"""


def board_in(folder):
    return json.loads((folder / "leaderboard.json").read_text())
