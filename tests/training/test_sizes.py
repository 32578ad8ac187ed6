import pytest
import torch

import ess
import zoo
from tests.helpers import SIX, TINY
from zoo.runs.model import count_parameters
from zoo.runs.run import Run
from zoo.runs.sizes import state_bytes
from zoo.utils.errors import InputError


@pytest.mark.parametrize("mixer", SIX)
def test_the_whole_model_has_the_parameters_that_were_asked_for(mixer):
    run = Run.create(TINY | {"mixer": mixer, "model.parameters": 300000})
    assert abs(count_parameters(run.untrained_model()) - 300000) <= 33  # half a hidden unit in both layers


def test_too_few_parameters_are_refused():
    with pytest.raises(InputError, match="With the narrowest MLPs"):
        Run.create(TINY | {"model.parameters": 100})


def test_the_blocks_short_convolution_replaces_that_of_the_preset():
    block = Run.create(TINY | {"mixer": "attention", "model.short_conv": 4}).untrained_model().backbone.blocks[0]
    assert (block.short_conv.kernel_size, block.mixer.short_conv) == ((4,), None)


@pytest.mark.parametrize(
    ("spec", "numbers"),
    [
        ({"name": "attention"}, 2 * 20 * 16),
        ({"name": "attention", "window": 5}, 2 * 4 * 16),
        ({"name": "gla", "heads": 2, "state_size": 3}, 3 * 16),
        ({"name": "mamba", "state_size": 4}, 32 * (4 + 3)),
        ({"name": "identity"}, 0),
    ],
)
def test_state_bytes_counts_what_the_model_must_keep(spec, numbers):
    assert state_bytes(zoo.Backbone(spec | {"seq_len": 20}, dim=16, depth=3), 20) == 4 * 3 * numbers


def test_a_plugins_nested_convolution_counts_and_a_broken_plugin_has_no_figure(own_registries):
    @zoo.register_mixer("mine")
    class Mine(zoo.Mixer):
        def __init__(self, dim, seq_len):
            super().__init__(dim, seq_len)
            self.local = torch.nn.Sequential(torch.nn.Conv1d(dim, dim, 8))

        def realize(self, x):
            values = x.mT[..., None]
            return ess.Realization({"h": (ess.Recurrence(values, values, values), values)}, None)

    backbone = zoo.Backbone("mine", dim=16, depth=1)
    assert state_bytes(backbone, 20) == 4 * 16 * (1 + 7)
    Mine.realize = None
    assert state_bytes(backbone, 20) is None
