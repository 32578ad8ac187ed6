"""A step never waits for the device, and replays as a graph unless that would change what it computes."""

import os
import random
import signal
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import zoo
from tests.helpers import SIX, TINY, Watch, assert_near
from zoo.data.batch import Batch
from zoo.ops.dispatch import auto, hardware
from zoo.runs.run import Run
from zoo.training import cuda_graph, step, trainer
from zoo.utils.errors import InputError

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
    monkeypatch.setattr("zoo.ops.dispatch.backends.why_no_numba", lambda: "a tape records only torch")

    def both(mixer, settings=TINY | {"trainer.max_steps": 10}, tolerance=1e-6):
        settings = settings | {"trainer.eval_every": 6, "model.depth": 1}
        runs = [zoo.train(mixer=mixer, out=str(on), **settings, **{"trainer.cuda_graph": on}) for on in (True, False)]
        assert_near(*(torch.cat([p.flatten() for p in zoo.load(run.path).parameters()]) for run in runs), tolerance)
        assert runs[0].test == pytest.approx(runs[1].test, rel=tolerance)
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
    ("change", "reason"),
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
def test_a_mixer_that_cannot_be_captured_runs_eagerly(change, reason, train, capsys):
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
    assert capsys.readouterr().out.count(f"without a CUDA graph, since {reason}") == 1


def test_a_failed_capture_stops_the_run_and_names_the_option(train, monkeypatch):
    monkeypatch.setattr(TapeRecorder, "capture", lambda recorder, work: torch.ones(2).view(3))
    with pytest.raises(InputError, match=r"could not be captured.*invalid for input.*trainer.cuda_graph=false"):
        train("hyena")


@pytest.mark.parametrize("name", ["orchid", "hyena", "mamba", "attention"])
def test_batches_of_many_lengths_share_a_few_graphs(name, train, capsys):
    rows = [f"{''.join(random.Random(n).choices('ACGT', k=20 + n % 50))},{n % 2}" for n in range(200)]
    Path("reads.csv").write_text("\n".join(["sequence,label", *rows]))
    settings = {
        "task": "classify",
        "task.path": "reads.csv",
        "task.token_dropout": 0,
        "model.dim": 16,
        "model.dropout": 0,
    }
    replays = train(name, settings | {"trainer.batch_size": 8, "trainer.max_steps": 30}, tolerance=1e-3)
    assert "without a CUDA graph" not in capsys.readouterr().out
    assert replays >= 30 - 4 * cuda_graph.WARM_UP_STEPS  # at lengths 32, 48, 64 and 69


@pytest.mark.parametrize(("length", "padded"), [(1, 32), (32, 32), (33, 48), (49, 64), (65, 96), (97, 100)])
@pytest.mark.parametrize("per_token", [(1,), (1, 3), (160,)], ids=["text", "series", "audio"])
def test_padding_to_few_lengths_keeps_the_tokens_and_masks_the_rest(length, padded, per_token):
    inputs = torch.randn(2, length * per_token[0], *per_token[1:])
    batch = cuda_graph.pad_to_few_lengths(Batch(inputs, torch.ones(2)), length, 100)
    assert batch.inputs.shape == (2, padded * per_token[0], *per_token[1:])
    assert torch.equal(batch.inputs[:, : inputs.shape[1]], inputs)
    assert batch.mask.tolist() == [[True] * length + [False] * (padded - length)] * 2


def test_a_cache_that_a_new_length_replaces_ends_all_replays():
    """The first graph would go on reading the tensor that was replaced."""
    owner = SimpleNamespace(cache=torch.ones(1))

    def cached_step(rates, microbatches):
        if len(owner.cache) != len(rates):
            owner.cache = torch.ones(len(rates))
        return rates * owner.cache

    graphed = cuda_graph.GraphedStep(cached_step, [owner], TapeRecorder())
    for length, why_eager in [(2, None)] * 5 + [(3, "it changes SimpleNamespace.cache in Python")]:
        assert graphed(torch.full((length,), 7.0), []).tolist() == [7] * length
        assert graphed.why_eager == why_eager


@pytest.fixture
def recorder(monkeypatch):
    """The real recorder, on a `torch.cuda` that does nothing."""
    for name in (
        "Stream",
        "CUDAGraph",
        "graph",
        "stream",
        "current_stream",
        "get_sync_debug_mode",
        "graph_pool_handle",
    ):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=MagicMock()))
    return cuda_graph.Recorder()


def test_captures_share_a_pool_and_let_other_threads_use_cuda(recorder):
    for _ in range(2):
        assert recorder.capture(lambda: 5)[1] == 5
    expected = {"pool": recorder.pool, "stream": recorder.stream, "capture_error_mode": "thread_local"}
    assert [call.kwargs for call in torch.cuda.graph.call_args_list] == [expected] * 2


def test_counting_syncs_passes_on_only_the_steps_own_warnings(recorder, monkeypatch):
    notice = "Synchronization debug mode is a prototype feature and does not yet detect all synchronizing operations"
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: warnings.warn(notice, stacklevel=1))
    with warnings.catch_warnings(record=True, action="always") as shown, recorder.counting_syncs() as syncs:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        warnings.warn("from a mixer", stacklevel=1)
    assert ([str(warning.message) for warning in shown], len(syncs)) == (["from a mixer"], 1)


def test_ctrl_c_during_a_trial_saves_and_tries_no_more_kernels(in_tmp, pretend_gpu, monkeypatch):
    tried = []

    def interrupted(backend, call):
        tried.append(call)
        os.kill(os.getpid(), signal.SIGINT)
        assert auto.DECISIONS._interrupted.wait(30)
        return {"backend": "torch"}

    def take_steps(self, take=trainer.Trainer._take_steps):
        monkeypatch.setattr(auto, "trial", interrupted)
        monkeypatch.setattr(hardware, "why_unavailable", lambda device: None)
        take(self)

    monkeypatch.setattr(hardware, "why_unavailable", lambda device: "not before the first step")
    monkeypatch.setattr(trainer.Trainer, "_take_steps", take_steps)
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 1, and saved"):
        zoo.train(mixer="orchid", **TINY, **{"trainer.cuda_graph": False})
    assert len(tried) == 1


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
