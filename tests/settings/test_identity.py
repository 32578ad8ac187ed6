"""A run is its whole resolved config and its data."""

import shutil

import numpy as np
import pytest
import yaml

import zoo
from tests.helpers import LEVEL, TINY, write_text, write_tokenizer
from zoo.settings import identity
from zoo.settings.options import mixer_parameters, task_parameters
from zoo.settings.resolve import resolve

pytestmark = pytest.mark.usefixtures("in_tmp", "own_registries")


def test_a_changed_default_is_another_run(monkeypatch):
    first = zoo.train(**TINY)
    monkeypatch.setitem(zoo.mixers.Orchid.__init__.__kwdefaults__, "filter_width", 8)
    second = zoo.train(**TINY)
    assert (second.path != first.path, second.params < first.params) == (True, True)
    assert zoo.train(mixer={"filter_width": 64}, **TINY) == first


def test_a_changed_default_of_a_users_class_is_another_run():
    results = []
    for width in (4, 8, 4):

        @zoo.register_mixer("mine")
        class Mine(zoo.mixers.Hyena):
            def __init__(self, dim, seq_len, width=width):
                super().__init__(dim, seq_len, filter_width=width)

        results.append(zoo.train(mixer="mine", **TINY))
    assert results[0] == results[2]
    assert results[0].params < results[1].params


@pytest.mark.parametrize("seed", [0, 1])
def test_a_plugins_changed_data_is_another_run(seed, in_tmp, zoo_command):
    (in_tmp / "level.py").write_text(LEVEL)
    settings, results = {"task": "level", "plugins": "level.py", "seed": seed, "trainer.max_steps": 2}, []
    for level in ("1", "100", "1"):
        (in_tmp / "level.txt").write_text(level)
        results.append(zoo.train(**settings))
    assert results[0] == results[2]
    assert results[1].test["loss"] > 100 * results[0].test["loss"]
    with pytest.raises(ValueError, match="the task's data differs"):
        zoo.train(**settings, out=results[1].path)
    with pytest.warns(UserWarning, match="not the data"):
        zoo.training.api.evaluate_run(results[1].path, {"plugins": "level.py"})

    (in_tmp / "level.txt").unlink()  # a prediction needs no data, and that of a regression is a number
    code, out, _ = zoo_command("predict", results[0].path, "level.py", "plugins=[level.py]")
    assert (code, abs(float(out.split("\t")[1])) > 0) == (0, True)


def test_a_stored_run_has_the_implied_value_of_a_newer_option(monkeypatch):
    result = zoo.train(out="run", **TINY)
    config = yaml.safe_load((result.path / "config.yaml").read_text())
    del config["mixer"]["transform"]
    (result.path / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setitem(zoo.mixers.Orchid.__init__.__kwdefaults__, "transform", "dft")
    assert zoo.load("run").backbone.blocks[0].mixer.transform == "dct"
    with pytest.raises(ValueError, match=r"mixer\.transform is dct there and dft here"):
        zoo.train(out="run", **TINY)


def test_every_option_of_a_released_constructor_has_an_implied_value():
    table, stored = identity._implied_table(), resolve({}).to_dict()
    # The names of these runs hold the options that they were released with.
    named_in_full = {"classify", "regress", "fuzzy_recall", "gated_deltanet"}
    assert all(
        set(table["mixer"][name]) == set(mixer_parameters(name)) for name in table["mixer"].keys() - named_in_full
    )
    assert all(set(table["task"][name]) == set(task_parameters(name)) for name in table["task"].keys() - named_in_full)
    assert set(table["model"]) == set(stored["model"])
    assert {*table["trainer"], *identity.INCIDENTAL} == set(stored["trainer"])


FOLDS = """
import numpy as np, torch, zoo

@zoo.register_task("folds")
class Folds(zoo.Task):
    seq_len, causal = 1, False

    def __init__(self, objective="first"):
        self.objective = objective

    def load(self, seed):
        targets = torch.from_numpy(np.load(f"fold{seed}.npy"))
        self.labels = np.arange(200)

        def draw(count, generator):
            rows = torch.randint(len(targets), (count,), generator=generator)
            return torch.zeros(count, 1, 1), targets[rows]

        return {"train": draw} | dict.fromkeys(("validation", "test"), (torch.zeros(4, 1, 1), targets[:4]))

    def encoder(self, dim):
        return torch.nn.Linear(1, dim)

    def head(self, dim):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(dim, 200))
"""


def test_one_changed_row_behind_a_sampler_of_the_runs_own_seed_is_another_run(in_tmp):
    (in_tmp / "folds.py").write_text(FOLDS)
    targets, results = np.full(1000, 156, np.uint8), []  # 156 is -100 in uint8
    for last in (156, 0):
        targets[-1] = last
        np.save("fold1.npy", targets)
        results.append(zoo.train(mixer="identity", task="folds", plugins="folds.py", seed=1, trainer={"max_steps": 9}))
    assert (results[0].path != results[1].path, results[0].test["accuracy"]) == (True, 1)
    shutil.rmtree(results[0].path)
    assert zoo.train(mixer="identity", task="folds", plugins="folds.py", seed=1, trainer={"max_steps": 9}) == results[1]


def test_a_tokenizer_with_other_rules_is_another_run(in_tmp):
    task = {"name": "lm", "path": write_text(in_tmp / "a.txt"), "tokenizer": "t.json", "length": 8}
    file = write_tokenizer(in_tmp / "t.json")
    first = zoo.train(mixer="gla", task=task, trainer={"max_steps": 1})
    file.write_text(file.read_text().replace('"normalizer": null', '"normalizer": {"type": "NFD"}'))
    assert zoo.train(mixer="gla", task=task, trainer={"max_steps": 1}).test["loss"] != first.test["loss"]
