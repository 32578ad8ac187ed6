import base64
import copy
import json
import math
import re
from xml.etree import ElementTree

import pytest
import scipy.stats
import torch
from torch import nn

import ess
import zoo
from ess.reporting.page import render
from tests.helpers import SIX, randn


class Leaky(nn.Module):
    """A user's own layer, which knows nothing of zoo."""

    def __init__(self, log_decay=0.0):
        super().__init__()
        self.log_decay = log_decay
        self.register_buffer("calls", torch.zeros(()))

    def realize(self, x):
        op = ess.Recurrence(x[:, None], x[:, None], torch.full((1, 1, 1, 1), self.log_decay))
        return ess.Realization({"main": (op, x[:, None])}, lambda mixed: mixed["main"][:, 0] / mixed["main"].std())

    def forward(self, x):
        self.calls += 1 + torch.rand(())
        y = self.realize(x).branches["main"][0].dense()[:, 0] @ x
        x.mul_(2)
        return y / y.std()


def test_a_users_layers_are_read_and_left_as_found():
    model = nn.Sequential(Leaky(), nn.Dropout(0.5), Leaky(-50.0))
    model[2].eval()
    x, state = torch.randn(3, 200, 12), torch.get_rng_state()
    report = ess.audit(model, x.clone(), cuts=[100])
    assert [(row["layer"], row["reading"]) for row in report.summary()] == [("0", "saturated"), ("2", "collapsed")]
    assert [module.training for module in model] == [True, True, False]
    assert model[0].calls == 0
    assert not model[0]._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), state)
    assert report.measurements[0].tolerance[0].mean() == 12
    assert ess.audit(model, x, cuts=[100], saturated=1, collapsed=0).summary()[0]["reading"] == "neither"


def test_averages_totals_maxima_and_intervals():
    model, x = zoo.Backbone("gla", dim=8, causal=False).double(), randn(5, 12, 8)
    report = ess.audit(model, x)
    layer_inputs = [model.blocks[0].mixer_norm(x), model.blocks[1].mixer_norm(model.blocks[0](x))]
    ops = [block.mixer.realize(z).branches["main"][0] for block, z in zip(model.blocks, layer_inputs, strict=True)]
    for direction in ("forward", "backward"):
        values = torch.stack([ess.entropy_ess(op, direction=direction) for op in ops])  # (layers, B, G, cuts)
        assert report.average(direction=direction) == pytest.approx(values.mean().item())
        assert report.total(direction=direction) == pytest.approx(2 * values.sum(2).mean().item())
        assert report.max(direction=direction) == pytest.approx(values.mean((1, 2)).max().item())
        assert report.average("utilisation", direction=direction) == pytest.approx(values.mean().item() / 2)
        per_input = values.mean((0, 2, 3)).numpy()
        expected = scipy.stats.t.interval(0.95, 4, per_input.mean(), scipy.stats.sem(per_input))
        assert report.interval(direction=direction) == pytest.approx(expected, rel=1e-4)
    assert report.average("causal") == pytest.approx(torch.stack([ess.causal_ess(op) for op in ops]).mean().item())
    counts = torch.stack([ess.tolerance_ess(op, tol=0.1) for op in ops])
    assert report.average("tolerance", tol=0.1) == pytest.approx(counts.mean().item())
    records = report.records()
    assert len(records) == 2 * 2 * 5 * 4 * 11
    assert [records[12][key] for key in ("layer", "input", "channel", "cut")] == ["blocks.0.mixer", 0, 1, 2]
    assert records[12]["entropy"] == pytest.approx(ess.entropy_ess(ops[0])[0, 1, 1].item())


@pytest.mark.parametrize("count", [2, 10, 11, 40])
def test_intervals_are_students(count):
    matrices = randn(count, 1, 30, 30).tril()
    values, (low, high) = ess.entropy_ess(matrices).mean((1, 2)), ess.audit(matrices).interval()
    expected = scipy.stats.t.interval(0.95, count - 1, values.mean().item(), scipy.stats.sem(values.numpy()))
    assert high - low == pytest.approx(expected[1] - expected[0], rel=2e-3)
    assert math.isnan(ess.audit(matrices[:1]).interval()[0])


@pytest.mark.parametrize("name", [*SIX, "identity"])
def test_padding_changes_no_figure_and_the_report_survives_json(name, tmp_path):
    model, x = zoo.Backbone(name, dim=8, seq_len=16).double(), randn(3, 16, 8)
    mask = torch.arange(16) >= torch.tensor([[5], [5], [16]])
    padded, alone = ess.audit(model, x, mask=mask), ess.audit(model, x[:2, 5:])
    assert (padded.average() > 0.99) == (name != "identity")
    assert [padded.average(), padded.max(), *padded.interval()] == pytest.approx(
        [alone.average(), alone.max(), *alone.interval()]
    )
    padded.save(tmp_path / "ess.json")
    loaded = ess.Report.load(tmp_path / "ess.json")
    assert str(loaded) == str(padded)
    assert json.dumps(loaded.records()) == json.dumps(padded.records())
    assert render([loaded]).count("data:image/svg+xml") == 4


def test_each_layers_total_is_in_the_table_the_page_and_the_file(tmp_path):
    op = ess.Recurrence(*randn(2, 2, 5, 30, 4), torch.zeros(1, 1, 1, 1))
    report, total = ess.audit(op), ess.entropy_ess(op).sum(1).mean().item()
    report.save(tmp_path / "ess.json")
    (stored,) = json.loads((tmp_path / "ess.json").read_text())["reports"][0]["totals"]
    assert (stored["layer"], stored["method"], stored["total"]) == ("operator", "exact", pytest.approx(total))
    assert f" {total:.1f} " in str(report)
    assert f"total {total:.1f}<" in render([report])


def test_a_report_of_format_2_opens_with_its_untrained_model(tmp_path):
    report, file = ess.audit(randn(2, 1, 8, 8)), tmp_path / "ess.json"
    report.untrained = ess.audit(randn(2, 1, 8, 8))
    report.save(file)
    (stored,) = json.loads(file.read_text())["reports"]
    for one in (stored, stored["untrained"]):
        del one["jacobians"], one["totals"]
    file.write_text(json.dumps({"format": 2, "reports": [stored]}))
    assert str(ess.Report.load(file)) == str(report)


def test_a_parallel_branch_is_reported_by_itself():
    report = ess.audit(zoo.create_mixer("m2", dim=4, causal=True), torch.randn(2, 10, 4))
    main, residual = report.summary()
    assert (main["branch"], residual["branch"]) == ("main", "residual")
    assert report.average() == main["entropy"] != residual["entropy"]
    assert report.average(direction="backward") == 0


def test_a_layer_that_is_called_twice_is_reported_twice():
    layer = zoo.create_mixer("gla", dim=8)
    report = ess.audit(nn.Sequential(layer, layer), torch.randn(1, 6, 8))
    assert [row["layer"] for row in report.summary()] == ["0", "0, call 2"]


@pytest.mark.parametrize(
    ("name", "length", "options", "coverage"),
    [
        ("hyena", 20, {}, "Measured: exact."),
        ("hyena", 300, {"seconds": 0.2}, r"exact, (\d of 8 channels, )?\d+ of 299 cuts"),
        ("hyena", 3000, {"channels": 1, "cuts": [1500], "seconds": 0.5}, r"estimated ±\d"),
        ("hyena", 3000, {"seconds": 0.05}, r"only within \d+ positions"),
        ("attention", 600, {"memory": 2e6}, "only within 64 positions"),
        ("mamba", 3000, {"seconds": 0.05}, r"exact, \d of 16 channels"),
    ],
)
def test_the_auditor_picks_a_method_and_says_which(name, length, options, coverage):

    report = ess.audit(zoo.create_mixer(name, dim=8, seq_len=length), torch.randn(1, length, 8), **options)
    assert re.search(coverage, str(report))
    assert 0.99 < report.average() <= report.average("ceiling")


def test_a_window_gives_a_lower_bound():
    op = ess.Convolution(randn(1, 200))
    windowed = ess.audit(op, method="windowed", cuts=[100], memory=200_000)
    assert windowed.average("tolerance") == windowed.average("ceiling") == 64 < ess.tolerance_ess(op, cuts=[100])


def test_errors_name_the_layer():
    model, x = zoo.Backbone(["gla", "hyena"], dim=8), torch.randn(2, 9, 8)
    with pytest.raises(ValueError, match=r"Embedding has no layer to audit.*not a sequence of vectors"):
        ess.audit(nn.Embedding(8, 8), torch.ones(2, 9, dtype=torch.long))
    with pytest.raises(ValueError, match=r"In blocks\.0\.mixer: The cut 9 is out of range"):
        ess.audit(model, x, cuts=[9])
    with pytest.raises(ValueError, match=r"In blocks\.0\.mixer: .*Raise memory"):
        ess.audit(model, x, memory=10)
    with pytest.raises(ValueError, match="at least two tokens"):
        ess.audit(model, x[:, :1])
    broken = copy.deepcopy(model)
    broken.blocks[1].mixer.convs[0].skip.data[3] = torch.nan
    with pytest.raises(ValueError, match=r"In blocks\.1\.mixer: The operator is not finite"):
        ess.audit(broken, x, channels=1)
    assert broken.training


def test_a_damaged_or_later_report_is_refused(tmp_path):
    for content, message in [("{]", "not an ESS report"), ('{"format": 4}', "Upgrade mixer-zoo")]:
        (tmp_path / "ess.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            ess.Report.load(tmp_path / "ess.json")


def test_users_text_stays_text():

    nasty = "<script>$x^$\x00&"
    model = nn.Sequential()
    model.add_module(nasty, Leaky())
    report = ess.audit(model, torch.randn(1, 4, 2))
    report.name, report.tokens, report.notes = nasty, [nasty] * 4, [nasty]
    page = render([report, report])
    for html in (page, report._repr_html_()):
        assert "<script>" not in html
        assert "&lt;script&gt;" in html
    assert "http" not in re.sub(r"base64,[^\"]+", "", page)
    figures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r"base64,([^\"]+)", page)]
    assert sum("<script>$x^$" in "".join(figure.itertext()) for figure in figures) == 5
