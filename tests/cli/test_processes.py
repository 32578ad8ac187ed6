"""What only a real process shows: imports, signals, memory and installs."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv

import pytest
import safetensors.torch
import torch

import zoo
from tests.helpers import ROOT, SIX, TINY, words, write_clips

ZOO = [sys.executable, "-m", "zoo"]


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def modules_after(code):
    return set(output(sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)").splitlines()[-1].split())


def test_help_has_examples_and_loads_no_torch():
    assert "zoo train mixer=orchid" in output(*ZOO, "--help")
    assert "torch" not in modules_after("import zoo.cli; zoo.cli.main([])")


def test_a_narrow_encoding_does_not_stop_the_output(in_tmp, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (in_tmp / "suite.yaml").write_text("mixers: {naïve: {mixer: identity}}\ntasks: recall", encoding="utf-8")
    assert "recall, na?ve" in output(*ZOO, "leaderboard", "suite=suite.yaml", "list=true")


def test_layers_load_only_torch():
    heavy = {
        "hydra",
        "timm",
        "accelerate",
        "transformers",
        "matplotlib",
        "pydantic",
        "pyarrow",
        "rich",
        "triton",
        "numba",
    }
    loaded = modules_after("import ess, sys; assert 'zoo' not in sys.modules; import zoo; zoo.Backbone('orchid')")
    assert "torch" in loaded
    assert not loaded & heavy


@pytest.mark.slow
def test_ctrl_c_sigterm_and_a_kill_lose_nothing(in_tmp):
    settings = TINY | {"trainer.max_steps": 600, "trainer.eval_every": 20, "trainer.target_accuracy": 1}
    command = [*ZOO, "train", *words(settings)]
    output(*command, "out=unbroken")
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen(
            [*command, "out=run"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stdout if line.startswith("step"))
            process.send_signal(number)
            error = process.communicate()[1]
        if number != signal.SIGKILL:
            assert (process.returncode, "Traceback" in error) == (130, False)
            assert "The same command resumes it" in error
    assert "Resuming from step" in output(*command, "out=run")
    resumed, unbroken = (safetensors.torch.load_file(f"{run}/model.safetensors") for run in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", SIX)
def test_every_mixer_takes_a_step_on_raw_speech(mixer, in_tmp):
    task = {"name": "speech", "path": write_clips(in_tmp / "clips", 3), "stride": 1}
    result = zoo.train(mixer=mixer, task=task, model={"dim": 16}, trainer={"max_steps": 1, "batch_size": 2})
    assert zoo.load(result.path).backbone.blocks[0].mixer.seq_len == 16_000
    assert 0 < result.test["loss"] < 5


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains(form, in_tmp):
    """The new environment borrows this one's dependencies, but not its editable install."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    source = f"git+{ROOT.as_uri()}"
    if form == "wheel":
        output(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
        source = next(in_tmp.glob("*.whl"))
    venv.create("env")
    programs = in_tmp / "env" / ("Scripts" if os.name == "nt" else "bin")
    output(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps", source)
    (next(in_tmp.glob("env/**/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(in_tmp) in output(programs / "python", "-c", "import zoo.configs as c; print(c.__file__)")
    output(programs / "zoo", "train", "mixer=orchid", "trainer=quick", "out=run")
    assert json.loads((in_tmp / "run/result.json").read_text())["steps"] == 10
