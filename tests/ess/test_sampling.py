"""Samples of cuts, intervals, and the readings that rest on them."""

import numpy as np
import pytest
import torch

import ess
import zoo
from benchmarks.ess_coverage import covered
from ess.reporting.advice import in_words
from ess.spectra.cuts import sampled_cuts
from tests.helpers import randn


def test_every_cut_of_every_input_is_equally_likely():
    tables = np.array([sampled_cuts(4, [(0, 21), (5, 16), (7, 10), (0, 0)], seed) for seed in range(2000)])
    assert np.bincount(tables[:, 0].flatten())[1:] == pytest.approx([400] * 20, rel=0.15)
    assert np.bincount(tables[:, 1].flatten())[6:] == pytest.approx([800] * 10, rel=0.15)
    assert (tables[:, 2:] == [[8, 9, 0, 0], [0, 0, 0, 0]]).all()


def test_short_inputs_count_at_their_own_cuts(tmp_path):
    matrices, lengths = randn(4, 1, 300, 300).tril(), [300, 30, 30, 30]
    report = ess.audit(matrices, mask=torch.arange(300) < torch.tensor(lengths)[:, None], seconds=0.05)
    alone = [ess.entropy_ess(matrices[n, :, :size, :size]).mean().item() for n, size in enumerate(lengths)]
    assert "of 299 cuts" in str(report)
    assert report.average() == pytest.approx(np.mean(alone), rel=0.03)
    report.save(tmp_path / "ess.json")
    for row in ess.Report.load(tmp_path / "ess.json").records()[::5]:
        own = matrices[row["input"], 0, : lengths[row["input"]], : lengths[row["input"]]]
        assert row["entropy"] == pytest.approx(ess.entropy_ess(own, cuts=row["cut"]).item())


def test_the_interval_covers_the_sampling_of_channels():
    spread = torch.logspace(-2, 0, 24).view(1, 24, 1, 1).double()
    op = ess.Recurrence(*randn(2, 6, 24, 30, 8), -spread)
    truth = ess.entropy_ess(op).mean().item()
    bounds = [ess.audit(op, channels=6, seed=seed, cuts="all").interval() for seed in range(20)]
    assert sum(low <= truth <= high for low, high in bounds) >= 17
    assert max(high - low for low, high in bounds) < truth


def test_the_coverage_benchmark_runs():
    assert covered(["hyena"], seeds=2, population=8)["hyena"]["covered"] == 2


@pytest.mark.parametrize(("log_decay", "expected"), [(0.0, "saturated"), (-0.7, "neither"), (-9.0, "collapsed")])
def test_length_alone_does_not_change_a_reading(log_decay, expected):
    readings = []
    for length in (40, 96, 400):
        op = ess.Recurrence(*randn(2, 8, 1, length, 16), torch.full((1, 1, 1, 1), log_decay))
        readings.append(ess.audit(op, seconds=0.05).summary()[0]["reading"])
    assert readings == ["too short", expected, expected]


def test_an_ess_that_still_rises_gets_no_reading_that_length_would_undo():
    scales, readings = torch.logspace(0, -0.6, 16).double(), set()
    for length in (64, 80, 512):
        op = ess.Recurrence(*randn(2, 8, 1, length, 16) * scales, torch.zeros(1, 1, 1, 1))
        readings.add(ess.audit(op, seconds=0.2).summary()[0]["reading"])
    assert readings - {"too short", "undecided"} == {"saturated"}


def test_a_state_of_two_that_is_half_used_is_not_collapsed_and_should_grow():
    report = ess.audit(ess.Recurrence(*randn(2, 4, 1, 40, 2), torch.full((1, 1, 1, 1), -20.0)))
    assert report.summary()[0]["reading"] == "neither"
    assert report.summary()[0]["share"] == pytest.approx((0.5, 0.5), abs=1e-3)
    report.facts = {"run": "run", "accuracy": 0.17, "state_options": {"operator": "mixer.state_size"}}
    assert in_words(report).endswith("mixer.state_size=8")


@pytest.mark.parametrize(
    ("facts", "command"),
    [
        ({"accuracy": 0.3, "can_penalise": True}, "trainer.decay_penalty=0.03"),
        ({"accuracy": 0.3, "can_penalise": False}, ""),
        ({"accuracy": 0.99, "can_penalise": True}, "zoo truncate run"),
    ],
)
def test_a_collapsed_state_is_repaired_or_shrunk_as_the_accuracy_says(facts, command):
    report = ess.audit(ess.Recurrence(*randn(2, 4, 1, 80, 16), torch.full((1, 1, 1, 1), -9.0)))
    report.facts = {"run": "run"} | facts
    assert in_words(report).partition("\n")[2].strip() == command


def test_the_length_that_is_advised_gives_a_reading():
    def audit(length):
        return ess.audit(ess.Recurrence(*randn(2, 8, 1, length, 16), torch.full((1, 1, 1, 1), -0.7)), seconds=0.05)

    assert "Take inputs of 128 tokens" in in_words(audit(40))
    assert audit(128).summary()[0]["reading"] == "neither"


def test_the_larger_sample_that_is_advised_settles_a_reading():
    def audit(count):
        return ess.audit(ess.Recurrence(*randn(2, count, 1, 80, 16), torch.full((1, 1, 1, 1), -0.7)), seconds=0.05)

    assert "A larger sample" in in_words(audit(1))
    assert audit(16).summary()[0]["reading"] == "neither"


def test_a_reading_needs_its_interval_and_a_fixed_state():
    op = ess.Recurrence(*randn(2, 2, 1, 80, 16), torch.tensor([0.0, -9]).view(2, 1, 1, 1))
    assert [ess.audit(one).summary()[0]["reading"] for one in (op, op.sample(0)[0])] == ["undecided"] * 2
    model = zoo.Backbone(["attention", "hyena", {"name": "attention", "window": 3}], dim=8)
    report = ess.audit(model, torch.randn(8, 20, 8))
    assert [row["reading"] for row in report.summary()][:2] == ["no fixed state"] * 2
    assert report.measurements[2].state_size == 2
    assert "Attention with no window at this length keeps every token" in in_words(report)
    assert "larger state" not in in_words(report)


def test_a_page_shows_intervals_and_commands(tmp_path):
    report = ess.audit(ess.Recurrence(*randn(2, 4, 1, 80, 16), torch.full((1, 1, 1, 1), -9.0)))
    report.facts = {"run": "runs/my <run>", "accuracy": 0.99}
    report.save_html(tmp_path / "ess.html")
    page = (tmp_path / "ess.html").read_text(encoding="utf-8")
    assert page.count('class="interval"') == 1
    assert "<code>zoo truncate &#39;runs/my &lt;run&gt;&#39;</code>" in page


def test_attention_is_offered_a_recurrence_that_holds_its_busiest_head():
    report = ess.audit(zoo.create_mixer("attention", dim=16), 8 * torch.randn(2, 20, 16))
    assert "gated_deltanet" not in in_words(report)
    report.facts = {"run": "run", "accuracy": 0.99}
    size = int(in_words(report).rpartition("mixer=gated_deltanet mixer.state_size=")[2])
    assert size / 2 < report.measurements[0].entropy.mean(0).max() <= size
