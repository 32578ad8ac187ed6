"""`zoo tune`, with the CPU and Triton's interpreter standing in for a GPU."""

import os
import time
from functools import partial

import pytest
import torch

from zoo.mixers import tuning
from zoo.ops.dispatch import auto, hardware, table

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton does not interpret beside a GPU")

CPU = torch.device("cpu")


def with_trials_that_misbehave(*arguments):
    def trial(call):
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
    hardware.is_cuda, auto.trial = lambda device: True, lambda call: entry
    return tuning.call_layer(*arguments)


@pytest.mark.slow
def test_crashes_hangs_and_errors_cost_only_their_case_and_are_tried_again(pretend_gpu, zoo_command, monkeypatch):
    def tune(call, *words):
        monkeypatch.setattr(tuning, "tune", partial(original, call=call))
        code, out, _ = zoo_command("tune", "mixers=orchid", "lengths=20", "dim=8", *words)
        assert code == 0
        return [out.count(text) for text in ("died or hung", "RuntimeError: no compiler", "0.33 times", "0.50 times")]

    original = tuning.tune
    monkeypatch.setattr(tuning, "SECONDS_PER_LAYER", 20)
    assert tune(with_trials_that_misbehave) == [3, 1, 2, 0]  # the static filter's transform is a case of its own
    assert os.getpid() not in [entry.get("pid") for entry in table.read(CPU).values()]
    assert tune(with_quick_trials) == [0, 0, 2, 4]
    assert tune(with_quick_trials, "again=true") == [0, 0, 0, 6]
    assert "won 0 of 6 cases" in zoo_command("list")[1]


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
