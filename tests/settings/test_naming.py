"""The names that an audit and a report give to the runs of a sweep."""

from zoo.settings.naming import names_by_settings
from zoo.settings.resolve import resolve


def names(*runs):
    return names_by_settings([resolve(settings).to_dict() for settings in runs])


def test_only_settings_that_differ_are_named():
    runs = [{"mixer": "gla", "mixer.state_size": size, "seed": seed} for size, seed in ((2, 0), (8, 0), (8, 1))]
    assert names(*runs) == ["gla state_size=2 seed=0", "gla state_size=8 seed=0", "gla state_size=8 seed=1"]
    assert names({"mixer": "gla"}, {"mixer": "gla", "trainer.quiet": True}) == ["gla", "gla"]


def test_a_mixers_options_are_compared_with_those_of_its_own_kind():
    runs = {"mixer": "gla", "mixer.heads": 1}, {"mixer": "gla", "mixer.heads": 2}, {"mixer": "hyena"}
    assert names(*runs) == ["gla heads=1", "gla heads=2", "hyena"]


def test_files_are_named_only_where_no_setting_differs():
    first, second = (resolve({"mixer": "gla"}).to_dict() | {"init": {"sha256": digest}} for digest in "ab")
    one, other = names_by_settings([first, second])
    assert one != other
    assert one.startswith("gla init=")
    assert names_by_settings([first, second | {"seed": 1}]) == ["gla seed=0", "gla seed=1"]
