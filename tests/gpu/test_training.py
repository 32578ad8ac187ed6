"""`zoo train` on the kernels, and its step as a CUDA graph."""

import os
import subprocess
import sys

import pytest
import torch

import zoo
from tests.helpers import ROOT, SIX, TINY, assert_near

pytest.importorskip("hydra")


def weights(run):
    return torch.cat([parameter.flatten() for parameter in zoo.load(run.path).parameters()])


def test_orchid_trains_on_the_kernels_as_on_torch(in_tmp):
    settings = TINY | {"model.depth": 1, "trainer.max_steps": 3, "trainer.eval_examples": 4, "trainer.batch_size": 4}
    runs = [
        zoo.train(mixer={"backend": name}, **settings, **{"trainer.precision": "fp32"}) for name in ("triton", "torch")
    ]
    assert runs[0].test["loss"] == pytest.approx(runs[1].test["loss"], rel=1e-3)
    assert_near(*map(weights, runs), 1e-3)


@pytest.mark.parametrize("name", SIX)
def test_a_captured_step_trains_as_an_eager_one(name, gpu, in_tmp, capsys, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    settings = TINY | {"trainer.max_steps": 12, "trainer.precision": "fp32", "model.dropout": 0.1}
    runs = [zoo.train(mixer=name, out=str(on), **settings, **{"trainer.cuda_graph": on}) for on in (True, False)]
    assert len(replays) == 9, capsys.readouterr().out
    assert_near(*map(weights, runs), 1e-2)


WAITING_MIXER = """
import torch, zoo

@zoo.register_mixer("waits")
class Waits(zoo.Mixer):
    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return x.cumsum(1)

zoo.train(mixer="waits", **{settings})
"""


def test_a_step_whose_capture_fails_names_the_option(gpu, in_tmp):
    """It has its own process, since torch may be unable to draw random numbers afterwards."""
    (in_tmp / "waits.py").write_text(WAITING_MIXER.format(settings=TINY | {"trainer.max_steps": 8}))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "waits.py"], env=environment, capture_output=True, text=True)
    assert "Set trainer.cuda_graph=false" in result.stderr
