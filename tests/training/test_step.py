"""A step never waits for the device, and replays as a graph unless that would change what it computes."""

import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import zoo
from tests.helpers import SIX, TINY, Watch, assert_near
from zoo.runs.run import Run
from zoo.training import step, trainer

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu captures real graphs")


@pytest.mark.parametrize(
    "settings",
    [
        *({"mixer": name} for name in (*SIX, "mamba2", "s4d")),
        {"mixer": "gla", "mixer.gate": "s6", "trainer.decay_penalty": 0.1, "trainer.accumulate": 2},
        {"mixer": "attention", "mixer.window": 3, "model.dropout": 0.1, "trainer.precision": "bf16"},
    ],
    ids=str,
)
def test_a_step_has_no_host_sync(settings):
    stepper, watch = step.Stepper(Run.create(TINY | settings), 4), Watch()
    stepper.advance(0, stepper.batches[0])
    train_step = stepper.train_step

    def watched(*tensors):
        with watch:
            return train_step(*tensors)

    stepper.train_step = watched
    stepper.advance(1, stepper.batches[1])
    assert "_fused_adamw_" in watch.names
    assert watch.syncs == []
    sums, norm = stepper.read_metrics()
    assert (sums["scored"], sums["loss"] > 16, norm > 0) == (16, True, True)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it keeps the ops with their Python arguments, and its capture has no effect."""

    def __init__(self):
        super().__init__()
        self.ops, self.originals = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self.originals += [(t, t.clone()) for t in tree_leaves((args, kwargs)) if is_plain_tensor(t)]
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op.namespace == "profiler" or torch.Tag.inplace_view in op.tags):
            self.ops.append((op, *tree_map(lambda t: t.detach() if is_tensor(t) else t, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, original in reversed(self.originals):
            tensor.data.copy_(original)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.ops:
            for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def is_plain_tensor(value):
    return is_tensor(value) and 0 not in value.stride()


class TapeRecorder:
    replays = 0

    def warming_up(self):
        return nullcontext()

    @contextmanager
    def counting_syncs(self):
        with Watch() as watch:
            yield watch.syncs

    def capture(self, work):
        with Tape() as tape:
            result = work()
        tape.undo()

        def replay():
            TapeRecorder.replays += 1
            tape.replay()

        return replay, result


@pytest.fixture
def train(in_tmp, own_registries, monkeypatch):
    """Trains with and without a graph, checks that both agree, and returns the number of replays."""
    monkeypatch.setattr(step, "Recorder", TapeRecorder)
    monkeypatch.setattr(step, "hardware", type("Gpu", (), {"is_cuda": lambda device: True}))
    monkeypatch.setattr(TapeRecorder, "replays", 0)

    def both(mixer):
        settings = TINY | {"trainer.max_steps": 10, "trainer.eval_every": 6, "model.depth": 1}
        runs = [zoo.train(mixer=mixer, out=str(on), **settings, **{"trainer.cuda_graph": on}) for on in (True, False)]
        assert_near(*(torch.cat([p.flatten() for p in zoo.load(run.path).parameters()]) for run in runs), 1e-6)
        assert runs[0].test == pytest.approx(runs[1].test)
        return TapeRecorder.replays

    return both


@pytest.mark.parametrize("name", SIX)
def test_a_replayed_step_trains_as_an_eager_one(name, train, capsys):
    assert train(name) == 7
    assert "without a CUDA graph" not in capsys.readouterr().out


def counted(mixer, x):
    mixer.calls += mixer.training
    return x / (1 + mixer.calls)


def next_count(state):
    state.calls += 1
    return 1 / state.calls


def rebound(mixer, x):
    mixer.scale = mixer.scale * 0.9 if mixer.training else mixer.scale
    return x * mixer.scale


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (lambda mixer, x: x / x.abs().max().item(), "it waits for the GPU"),
        (lambda mixer, x: x * x[x > 0].mean(), "it waits for the GPU"),
        (lambda mixer, x: x * random.random(), "it draws random numbers on the host"),
        (lambda mixer, x: x * mixer.rng.random(), "it changes Own.rng in Python"),
        (lambda mixer, x: x * next_count(mixer.state), "it changes Own.state in Python"),
        (counted, "it changes Own.calls in Python"),
        (rebound, "it changes Own._buffers in Python"),
    ],
)
def test_a_mixer_that_cannot_be_captured_runs_eagerly(change, obstacle, train, capsys):
    @zoo.register_mixer("own")
    class Own(zoo.Mixer):
        def __init__(self, dim: int, seq_len: int, causal: bool = False):
            super().__init__(dim, seq_len, causal)
            self.calls, self.proj = 0, torch.nn.Linear(dim, dim)
            self.rng, self.state = np.random.default_rng(0), SimpleNamespace(calls=0)
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return self.proj(change(self, x))

    assert train("own") == 0
    assert capsys.readouterr().out.count(f"without a CUDA graph, since {obstacle}") == 1


def test_a_failed_capture_leaves_no_trace(train, monkeypatch, capsys):
    def fail(recorder, work):
        with monkeypatch.context() as patch:
            patch.setattr(torch.optim.AdamW, "step", lambda *given: torch.ones(2).view(3))
            work()

    monkeypatch.setattr(TapeRecorder, "capture", fail)
    assert train("hyena") == 0
    assert "its capture failed" in capsys.readouterr().out


def test_reading_the_metrics_seldom_changes_nothing_and_keeps_the_last_good_checkpoint(in_tmp, monkeypatch):
    settings = TINY | {"trainer.max_steps": 20, "trainer.eval_every": 8}
    often, take_steps, reads = zoo.train(out="often", **settings), trainer.Trainer._take_steps, []

    def five_at_a_time(self):
        self.steps_between_reads = 5
        take_steps(self)
        reads.append(self.progress.step)

    monkeypatch.setattr(trainer.Trainer, "_take_steps", five_at_a_time)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "CHECKPOINT_SHARE_OF_TIME", 1e9)
    assert zoo.train(out="seldom", **settings).test == often.test
    assert reads == [5, 8, 13, 16, 20]

    monkeypatch.setattr(step, "learning_rate", lambda step, options: torch.nan if step == 10 else 1e-3)
    with pytest.raises(trainer.DivergenceError, match="checkpoint of step 8 stays"):
        zoo.train(out="diverged", **settings)
    with pytest.warns(UserWarning, match="step 8"):
        assert all(parameter.isfinite().all() for parameter in zoo.load("diverged").parameters())
