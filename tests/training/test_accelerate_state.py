"""Training and the caller's own use of accelerate leave each other alone."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState

import zoo
from tests.helpers import TINY

pytestmark = pytest.mark.usefixtures("in_tmp")
STATES = (PartialState, AcceleratorState, GradientState)


@pytest.fixture(autouse=True)
def new_state(monkeypatch):
    for kind in STATES:
        monkeypatch.setattr(kind, "_shared_state", {})


def loss_of(out, **trainer):
    return zoo.train(mixer="hyena", trainer={"tensorboard": True, "accumulate": 2, **trainer}, out=out, **TINY).test[
        "loss"
    ]


def test_a_run_leaves_no_state_and_takes_none():
    alone = loss_of("alone")
    assert loss_of("half", precision="bf16") != alone
    assert not any(kind._shared_state for kind in STATES)
    own = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    own.sync_gradients = False
    assert loss_of("beside") == alone
    assert (own.mixed_precision, own.gradient_accumulation_steps, own.sync_gradients) == ("bf16", 4, False)


def test_a_launchers_backend_compiles_the_training_step(monkeypatch):
    backends = []
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")
    monkeypatch.setattr(torch, "compile", lambda model, **options: backends.append(options["backend"]) or model)
    loss_of("run")
    assert backends == ["aot_eager"]
