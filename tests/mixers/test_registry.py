import pytest
import torch

import zoo
from tests.helpers import BASELINES, SIX


def test_the_built_in_mixers_and_their_directions():
    others = ["causal_orchid", "gated_deltanet", "identity", "la", "liquid_s4", "mamba3", "wla"]
    assert zoo.list_mixers() == sorted([*SIX, *BASELINES, *others])
    assert [name for name in zoo.list_mixers() if not zoo.create_mixer(name, dim=8).causal] == ["m2", "orchid"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("orchd", {}, "Did you mean 'orchid'"),
        ("orchid", {"transfrom": "dft"}, "Did you mean 'transform'"),
        ("orchid", {"causal": True}, "computed from the whole input"),
        ("orchid", {"sigma": "tanh"}, "only with conditioning=type2"),
        ("orchid", {"backend": "torch-fftconv"}, "cannot filter in the dct"),
        ("hyena", {"order": 0}, "order must be positive"),
        ("m2", {"filter_features": 4}, "must be odd"),
        ("gla", {"gate": "scaler"}, "Did you mean 'scalar'"),
        ("gla", {"short_conv": True}, "number of taps"),
        ("mamba", {"state_size": 0}, "state_size must be positive"),
        ("mamba2", {"groups": 3}, r"groups \(3\) must divide heads"),
        ("mamba3", {"state_size": 3}, "at least 4"),
        ("liquid_s4", {"degree": 0}, "degree must be positive"),
        ("s4d", {"state_size": 3}, "positive and even"),
        ("attention", {"heads": 8}, "even dim / heads"),
    ],
)
def test_an_impossible_option_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.create_mixer(name, dim=8, **options)


def test_bad_inputs_are_named():
    mixer = zoo.create_mixer("gla", dim=8)
    with pytest.raises(ValueError, match=r"x must be \(batch, length, 8\)"):
        mixer(torch.randn(2, 8, 5))
    with pytest.raises(ValueError, match="mask must be a bool or integer tensor"):
        mixer(torch.randn(2, 5, 8), mask=torch.ones(2, 5))


def test_a_name_can_be_redefined_only_by_its_owner(own_registries):
    for scale in (1, 2):

        @zoo.register_mixer("mine")
        class Mine(zoo.Mixer):
            factor = scale

    assert zoo.create_mixer("mine", dim=4).factor == 2
    with pytest.raises(ValueError, match="'orchid' exists already"):
        zoo.register_mixer("orchid")(Mine)
    with pytest.raises(ValueError, match="Name the mixer"):
        zoo.register_mixer(Mine)
