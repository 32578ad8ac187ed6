"""Sweeps through launchers, and one run in two processes."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import zoo
from tests.helpers import TINY, assert_near, words


def results_in(folder):
    found = [json.loads(file.read_text()) for file in folder.glob("*/result.json")]
    return {(result["mixer"], result["seed"]): result["test"] for result in found}


def test_a_sweep_runs_every_combination_and_survives_a_failure(zoo_command, in_tmp):
    code, out, errors = zoo_command(
        "train", "mixer=gla,orchid", "-m", "seed=range(2)", "mixer.causal=true", *words(TINY)
    )
    assert set(results_in(in_tmp / "runs")) == {("gla", 0), ("gla", 1)}
    assert (code, "2 of 4 runs did not finish" in errors) == (2, True)
    assert out.count("Orchid cannot be causal") == 2
    assert "over 2 seeds" in out


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("seed=0,1", "Add -m"),
        ("hydra/launcher=joblib", "Add -m"),
        ("-m mixer=gla,orchd", "Did you mean 'orchid'"),
        ("-m seed=interval(0,1)", "lists no values"),
        ("-m hydra.launcher.n_jobs=2", "needs a launcher"),
    ],
)
def test_a_bad_sweep_starts_nothing(extra, message, zoo_command, in_tmp):
    code, _, errors = zoo_command("train", *words(TINY), *extra.split())
    assert (code, message in errors, list(in_tmp.iterdir())) == (2, True, [])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_launchers_give_the_same_runs_with_a_users_mixer(launcher, zoo_command, in_tmp, own_registries):
    (in_tmp / "mine.py").write_text("import zoo\nzoo.register_mixer('mine')(type('Mine', (zoo.mixers.Hyena,), {}))")
    sweep = ["train", "-m", "mixer=mine,gla", "plugins=[mine.py]", *words(TINY)]
    assert zoo_command(*sweep, "out=here")[0] == 0
    command = [sys.executable, "-m", "zoo", *sweep, "out=l'été 2", *f"hydra/launcher={launcher}".split()]
    subprocess.run(command, check=True)
    here, there = results_in(in_tmp / "here"), results_in(in_tmp / "l'été 2")
    assert set(there) == {("mine", 0), ("gla", 0)}
    assert all(there[key] == pytest.approx(here[key], rel=1e-4) for key in here)
    assert (in_tmp / "l'été 2/.launcher").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "accumulate"), [(7, 3), (1, 1)])
def test_two_processes_give_the_weights_of_one(batch_size, accumulate, in_tmp):
    """Neither the batch nor the test set divides evenly. With a batch of 1, one process has nothing to do."""
    settings = TINY | {"mixer": "hyena", "task.test_examples": 33, "trainer.max_steps": 6, "trainer.device": "cpu"}
    settings |= {"trainer.batch_size": batch_size, "trainer.accumulate": accumulate}
    one = zoo.train(**settings, out="one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={20_000 + os.getpid() % 10_000}", "-m", "zoo", "train", *words(settings)]
    out = subprocess.check_output([*command, "out=two"], text=True)
    assert (out.count("in 2 processes"), out.count("The run is in")) == (1, 1)
    assert json.loads((in_tmp / "two/result.json").read_text())["test"] == pytest.approx(one.test, rel=1e-5)
    weights = (safetensors.torch.load_file(f"{run}/model.safetensors").values() for run in ("two", "one"))
    assert_near(*(torch.cat([weight.flatten() for weight in each]) for each in weights), 1e-5)


def test_a_runs_name_survives_a_new_option(own_registries):
    from zoo.settings.resolve import resolve

    names = []
    for constructor in (lambda dim, seq_len: None, lambda dim, seq_len, newer=3: None):
        zoo.register_mixer("mine")(constructor)
        names.append(resolve({"mixer": "mine"}).name)
    assert names[0] == names[1] != resolve({"mixer": "mine", "mixer.newer": 4}).name


OUT_OF_TIME = """
import pathlib, zoo
from submitit.core.utils import UncompletedJobError

@zoo.register_mixer("slow")
class Slow(zoo.Mixer):
    def forward(self, x):
        if list(pathlib.Path().glob("runs/*/checkpoint.pt")) and not pathlib.Path("stopped").exists():
            pathlib.Path("stopped").touch()
            raise UncompletedJobError("Job not requeued because: timed-out too many times.")
        return x.cumsum(1)
"""


@pytest.mark.slow
def test_a_run_that_meets_a_time_limit_resumes(in_tmp):
    (in_tmp / "slow.py").write_text(OUT_OF_TIME)
    sweep = ["train", "-m", "mixer=slow", "plugins=[slow.py]", *words(TINY), "hydra/launcher=submitit_local"]
    subprocess.run([sys.executable, "-m", "zoo", *sweep], check=True)
    assert ((in_tmp / "stopped").exists(), set(results_in(in_tmp / "runs"))) == (True, {("slow", 0)})
