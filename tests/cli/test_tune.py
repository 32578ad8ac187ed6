"""`zoo tune`, with the CPU and Triton's interpreter standing in for a GPU."""

import os
import random
import time
from functools import partial

import pytest
import torch

from zoo.cli.tune import DEFAULTS, _layers
from zoo.mixers import tuning
from zoo.ops.dispatch import auto, hardware, table
from zoo.runs.run import Run
from zoo.training.step import Stepper

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton does not interpret beside a GPU")

CPU = torch.device("cpu")


def with_trials_that_misbehave(*arguments):
    def trial(backend, call):
        if call.op.name == "transform":
            os._exit(1)
        if call.options.get("take_abs"):
            time.sleep(600)
        if call.op.name == "filter":
            raise RuntimeError("no compiler\nwas found")
        return {"backend": "torch", "ms": {"torch": 1.0, "triton": 3.0}, "pid": os.getpid()}

    hardware.is_cuda, auto.trial = lambda device: True, trial
    return tuning.call_layer(*arguments)


def with_quick_trials(*arguments):
    entry = {"backend": "torch", "ms": {"torch": 1.0, "triton": 2.0}}
    hardware.is_cuda, auto.trial = lambda device: True, lambda backend, call: entry
    return tuning.call_layer(*arguments)


@pytest.mark.slow
def test_crashes_hangs_and_errors_cost_only_their_case_and_are_tried_again(pretend_gpu, zoo_command, monkeypatch):
    def tune(call, *words):
        monkeypatch.setattr(tuning, "tune", partial(original, call=call))
        code, out, _ = zoo_command("tune", "mixers=orchid", "lengths=20", "dim=8", *words)
        assert code == 0
        return [
            out.count(text) for text in ("crashed", "hung", "RuntimeError: no compiler", "0.33 times", "0.50 times")
        ]

    original = tuning.tune
    monkeypatch.setattr(table, "IDLE_SECONDS", 20)
    assert tune(with_trials_that_misbehave) == [2, 2, 1, 4, 0]  # the static filter's transform is a case of its own
    assert os.getpid() not in [entry.get("pid") for entry in table.read(CPU).values()]
    assert tune(with_quick_trials) == [0, 0, 0, 4, 5]
    assert tune(with_quick_trials, "again=true") == [0, 0, 0, 0, 9]
    assert "won 0 of 9 cases" in zoo_command("list")[1]


@pytest.mark.parametrize("mixer", ["orchid", "hyena", "m2", "mamba", "attention"])
def test_tuning_covers_the_cases_of_classify(mixer, pretend_gpu, in_tmp, monkeypatch):
    monkeypatch.setattr(auto, "trial", lambda backend, call: {"backend": "torch"})
    monkeypatch.setattr(hardware, "package_version", lambda name: "3.8.0")  # as if flash-attn were installed
    monkeypatch.setattr(hardware, "why_no_gpu", lambda device: None)
    (layer,) = _layers(DEFAULTS | {"mixers": mixer, "lengths": 32, "batch_size": 2})
    tuned = tuning.call_layer(layer, CPU, 0, False)

    rows = [f"{''.join(random.Random(n).choices('ACGT', k=18 + n % 13))},{n % 2}" for n in range(60)]
    (in_tmp / "reads.csv").write_text("\n".join(["sequence,label", *rows]))
    stepper = Stepper(
        Run.create({"task": "classify", "task.path": "reads.csv", "mixer": mixer, "trainer.cuda_graph": False}), 32
    )
    batch, auto.DECISIONS = stepper.batches[0], auto.Decisions()
    with torch.autocast("cpu", torch.bfloat16):
        stepper.model(batch.inputs, batch.mask)
    used = {key for _, key in auto.DECISIONS.entries}
    assert any("masked" in key for key in used)
    assert used <= set(tuned)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lengths=[0]", "whole numbers"),
        ("dtypes=bf16", "Unknown dtype"),
        ("dtypes=[]", "at least one"),
        ("mixers=[orkid]", "Did you mean 'orchid'"),
        ("dim=0.5", "whole number"),
        ("lengths=[128,300000]", "up to 262,144"),
        ("length=8", "'lengths'"),
        ("again=true", "GPU"),
    ],
)
def test_bad_input_and_a_missing_gpu_are_named(word, message, zoo_command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    code, _, errors = zoo_command("tune", word)
    assert code == 2
    assert message in errors


def test_the_list_says_why_a_backend_is_unavailable(zoo_command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "Unavailable: it needs an NVIDIA GPU" in zoo_command("list")[1]
