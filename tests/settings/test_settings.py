import pytest

from zoo.settings import presets
from zoo.settings.resolve import resolve
from zoo.utils.errors import InputError

TUNED_FOR = {"cifar10": "cifar10", "raw_speech": "speech"}


def test_settings_beat_presets_which_beat_signatures():
    assert [resolve({"mixer": "gla"}).mixers[0][key] for key in ("heads", "short_conv")] == [4, 3]
    assert resolve({"mixer": "gla", "mixer.short_conv": 0}).mixers[0]["short_conv"] == 0
    assert resolve({"trainer": "quick", "trainer.batch_size": 2}).trainer.max_steps == 10


def test_every_spelling_of_one_run_has_one_name():
    name = resolve({"mixer.transform": "dft", "model.dim": 32}).name
    assert resolve({"mixer": {"name": "orchid", "transform": "dft", "dim": 32}}).name == name
    assert resolve({"mixer": [{"name": "orchid", "transform": "dft"}], "model": {"dim": "32"}}).name == name
    assert resolve({"mixer.transform": "dft", "model.dim": 32, "trainer.tensorboard": True}).name == name
    assert resolve({"model.dim": 32}).name != name


def test_the_options_of_a_hybrid():
    settings = {"mixer": ["mamba", "gla", "attention"], "mixer.heads": 2, "mixer.attention.heads": 8}
    assert [spec.get("heads") for spec in resolve(settings).mixers] == [None, 2, 8]


def test_the_task_sets_the_direction_unless_the_user_does():
    assert resolve({"mixer": "mamba"}).mixers[0]["causal"]
    assert not resolve({"mixer": "mamba", "task": "speech"}).mixers[0]["causal"]
    assert resolve({"mixer": "mamba", "task": "speech", "mixer.causal": True}).mixers[0]["causal"]


@pytest.mark.parametrize("group", ["mixer", "task", "model", "trainer"])
def test_every_preset_resolves_to_its_own_run(group):
    needs_settings = {"task": ("classify", "regress", "speech_raw", "tag", "tag_genome"), "model": TUNED_FOR}
    names = [name for name in presets.preset_names(group) if name not in needs_settings.get(group, ())]
    assert len({resolve({group: name}).name for name in names}) == len(names) > 0


@pytest.mark.parametrize(("preset", "task"), TUNED_FOR.items())
def test_a_tuned_preset_sets_options_of_its_own_task_and_refuses_another(preset, task):
    config = resolve({"model": preset, "task": task})
    assert (config.task["stem"], config.trainer.optimizer, config.trainer.schedule) == (True, "muon", "cosine")
    with pytest.raises(InputError, match=f"is a preset for one task. Add task={task}"):
        resolve({"model": preset})
