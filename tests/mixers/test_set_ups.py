"""The options that a task's preset gives a mixer: bands for waveforms, and Mamba's start on recall."""

import math

import pytest
import scipy.fft
import torch

import zoo
from tests.helpers import assert_near, write_clips
from zoo.mixers.layers.band_filter import GAIN, BandFilter
from zoo.mixers.orchid.domain import Domain
from zoo.runs.run import Run


def test_each_band_passes_its_own_pitch_with_its_gain():
    bands = BandFilter(24, 16_000, stretch=1).requires_grad_(False)
    responses = torch.from_numpy(scipy.fft.dct(bands(16_000).numpy())) / 2  # a bin is half a hertz
    pitches = bands.log_frequency.exp() * 16_000 / (2 * math.pi)
    assert 100 < pitches[0] < pitches[-1] < 5000
    assert_near(responses[:12].argmax(1) / 2, pitches, 0.01)
    assert_near(responses[:12].amax(1), GAIN * bands.gain[:12], 0.15)
    assert responses[12:].argmax(1).tolist() == [0] * 12
    assert_near(responses[12:, 0], torch.full((12,), float(GAIN)), 0.02)


@pytest.mark.parametrize("stretch", [1, 2.5])
@pytest.mark.parametrize("length", [1, 7, 4001])
def test_the_taps_of_bands_follow_their_formula_also_under_autocast(length, stretch):
    bands = BandFilter(5, 4000, stretch).requires_grad_(False)
    n, width = torch.arange(length, dtype=torch.float64), bands.log_width.exp()[:, None] / stretch
    frequency = torch.cat([bands.log_frequency.exp(), torch.zeros(3)])[:, None] / stretch
    envelope = GAIN * bands.gain[:, None] * width * (1 + width * n) * (-width * n).exp()
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(bands(length), (envelope * (frequency * (n + 0.5)).cos()).float(), 1e-5)


@pytest.mark.parametrize("stretch", [1, 4])
def test_orchids_transform_leaves_a_band_its_gain(stretch):
    static = zoo.create_mixer("orchid", dim=24, seq_len=4000, filter_kind="bands", filter_stretch=stretch).static
    response = static(Domain("dct", torch.empty(1, 4000 * stretch, 24), None, "auto"))[0].detach()
    assert_near(response[:, :12].amax(0), GAIN * static.filter.gain[:12].detach(), 0.15)
    assert_near(response[:, :12].argmax(0) * math.pi / 4000, static.filter.log_frequency.exp().detach(), 0.01)


@pytest.mark.parametrize("options", [{}, {"transform": "dft"}, {"placement": "time"}, {"placement": "frequency"}])
@pytest.mark.parametrize("mask", [None, torch.arange(20) < torch.tensor([[20], [9]])])
def test_the_conditioned_part_of_the_kernel_is_scaled(options, mask):
    def output(scale):
        torch.manual_seed(0)
        mixer = zoo.create_mixer("orchid", dim=8, conditioning_scale=scale, **options).double()
        return mixer(torch.randn(2, 20, 8, dtype=torch.float64), mask)

    assert_near(output(3) - output(1), 4 * (output(1) - output(0.5)))
    assert not torch.allclose(output(3), output(1))


@pytest.mark.parametrize("order", [list, lambda modules: reversed(list(modules))])
def test_mimetic_mamba_is_so_again_after_a_reset(order):
    mixer = zoo.create_mixer("mamba", dim=16, mimetic=True)
    assert mixer.state_dict().keys() == zoo.create_mixer("mamba", dim=16).state_dict().keys()
    for module in order(mixer.modules()):
        getattr(module, "reset_parameters", lambda: None)()
    _, delta, A, B, C, _ = mixer._streams(torch.randn(2, 30, 16), None)
    assert_near(B, C, 1e-6)
    assert B.std() > 0.01
    assert_near(A[0], -0.01 * torch.arange(1.0, 17), 1e-6)
    assert 0.9 < torch.nn.functional.softplus(delta).mean() < 1.1
    assert (mixer.conv1d.weight[..., -2:] > 0).all()


@pytest.mark.parametrize("name", ["gla", "gated_deltanet"])
def test_a_bigram_convolution_starts_on_the_last_two_tokens(name):
    taps = zoo.create_mixer(name, dim=16, short_conv=4, bigram_conv=True).short_conv.weight
    assert taps[..., -2:].min() >= 0
    assert taps[..., -2:].mean() > 5 * taps[..., :-2].abs().mean()


def test_the_task_chooses_the_set_up(in_tmp):
    speech = {"task": "speech", "task.path": str(write_clips(in_tmp / "clips"))}
    assert [Run.create({"mixer": "mamba"} | task).config.mixers[0]["mimetic"] for task in ({}, speech)] == [True, False]
    framed, raw = (Run.create(speech | {"task.stride": stride}).config for stride in (160, 1))
    assert [config.mixers[0]["filter_kind"] for config in (framed, raw)] == ["implicit", "bands"]
    assert Run.create(speech | {"task.stride": 1, "model": "base"}).config.model.dim == 128 != raw.model.dim

    base = zoo.train(**speech, trainer="quick", model={"dim": 8})
    finer = Run.create({"init": base.path, "task.stride": 1})
    assert (finer.config.model.dim, finer.config.mixers[0]["filter_stretch"]) == (8, 160)
    finer.initial_model()
    assert "backbone" in finer.transferred.loaded
