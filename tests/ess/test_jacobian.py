"""ESS by the Jacobian, held to one SVD of the dense block."""

import math

import pytest
import torch
from torch import nn

import ess
import zoo
from benchmarks.ess_jacobian import dense_ess, layer_named
from ess.spectra.jacobian import Jacobian
from tests.helpers import SIX


@pytest.mark.parametrize(("kind", "state"), [(nn.GRU, 12), (nn.LSTM, 24)])
def test_a_recurrent_network_matches_the_dense_result_in_both_directions(kind, state):
    rnn, x = kind(16, 12, batch_first=True, bidirectional=True), torch.randn(2, 32, 16)
    for direction in ("forward", "backward"):
        found = ess.jacobian_ess(rnn, x, cuts=[1, 20], direction=direction)
        expected = [[dense_ess(rnn, own, cut, direction) for cut in (1, 20)] for own in x]
        torch.testing.assert_close(found, torch.tensor(expected).double(), rtol=1e-3, atol=0)
        assert 3 < found.min() <= found.max() <= state


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", SIX)
def test_each_mixer_is_within_one_percent_of_the_dense_result(name, direction):
    mixer = zoo.create_mixer(name, dim=16, seq_len=40, causal=direction == "forward" and name != "orchid")
    x = torch.randn(1, 40, 16)
    found, error = ess.jacobian_ess(mixer.requires_grad_(False), x, cuts=[20], direction=direction, return_error=True)
    assert found.item() == pytest.approx(dense_ess(mixer, x[0], 20, direction), rel=0.01)
    assert error <= 0.01 * found


@pytest.mark.parametrize("name", ["gru", "lstm", "gla"])
def test_a_long_loop_runs_in_forward_mode_with_the_same_result(name, monkeypatch):
    monkeypatch.setattr("ess.spectra.jacobian.LONG_LOOP", 8)
    monkeypatch.setattr(Jacobian, "_by_second_pass", lambda *_: pytest.fail("That takes quadratic time."))
    layer, x = layer_named(name), torch.randn(1, 8, 16)
    assert ess.jacobian_ess(layer, x).item() == pytest.approx(dense_ess(layer, x[0], 4), rel=0.01)


def test_a_stack_has_a_rough_figure_within_its_stated_error():
    stack, x = zoo.Backbone(["attention", "hyena"], dim=16, seq_len=48), torch.randn(1, 48, 16)
    found, error = ess.jacobian_ess(stack, x, error=0.2, return_error=True)
    assert 0 < abs(found - dense_ess(stack, x[0], 24)) < error < 0.2 * found


def test_the_products_do_not_grow_with_the_length(monkeypatch):
    counts, times = [], Jacobian.transposed_times
    monkeypatch.setattr(Jacobian, "transposed_times", lambda self, u: counts.append(len(u)) or times(self, u))
    gru, totals = nn.GRU(16, 12, batch_first=True), []
    for length in (20, 200):
        assert ess.jacobian_ess(gru, torch.randn(1, length, 16)) > 3
        totals.append(sum(counts))
        counts.clear()
    assert totals[0] == totals[1] < 150  # the longer block has 1,200 rows


@pytest.mark.parametrize("name", ["hyena", "gla", "attention"])
def test_round_off_that_runs_backward_in_a_causal_mixer_counts_as_nothing(name):
    mixer, x = zoo.create_mixer(name, dim=8, causal=True), torch.randn(1, 70, 8)
    assert ess.jacobian_ess(mixer, x, cuts=[1, 35, 69], direction="backward").tolist() == [[0, 0, 0]]
    assert ess.jacobian_ess(mixer, x, cuts=[69]) > 1


@pytest.mark.parametrize("name", ["orchid", "gla"])
def test_padding_counts_for_nothing(name):
    mixer, x = zoo.create_mixer(name, dim=8, seq_len=16), torch.randn(2, 16, 8)
    mask = torch.arange(16) >= torch.tensor([[5], [16]])
    padded = ess.jacobian_ess(mixer, x.masked_fill(~mask[..., None], math.nan), cuts=[3, 11], mask=mask)
    assert padded.isnan().tolist() == [[True, False], [True, True]]
    assert padded[0, 1].item() == pytest.approx(dense_ess(mixer, x[0, 5:], 6), rel=0.01)


def test_a_mask_limits_a_function_that_takes_none():
    matrix, x = torch.randn(12, 12), torch.randn(1, 12, 1)
    found = ess.jacobian_ess(lambda x: matrix @ x, x, cuts=[4], mask=torch.arange(12)[None] < 7)
    assert found.item() == pytest.approx(ess.entropy_ess(matrix[:7, :7], cuts=[4]).item(), rel=1e-4)


class RunningSum(torch.autograd.Function):
    """A fused op whose backward pass autograd cannot see into."""

    @staticmethod
    def forward(ctx, x):
        return x.cumsum(1)

    @staticmethod
    def backward(ctx, dy):
        return dy.detach().flip(1).cumsum(1).flip(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("beside", [0, 1])
def test_an_op_without_a_second_derivative_is_measured(dtype, beside):
    def function(x):  # beside another path, a second backward pass drops the op's own in silence
        y = RunningSum.apply(x.tanh()) / 8
        return y + x.roll(1, 1).sin() if beside else y

    x = torch.randn(1, 64, 8, dtype=dtype)
    found, error = ess.jacobian_ess(function, x, return_error=True)
    expected = dense_ess(function, x[0], 32)
    assert found.item() == pytest.approx(expected, rel=0.01)
    assert abs(found - expected) <= error + 1e-6


def test_a_module_is_left_as_found_and_inference_mode_is_no_obstacle():
    model = nn.Sequential(zoo.create_mixer("gla", dim=8), nn.Dropout(0.5))
    x, state = torch.randn(1, 12, 8), torch.get_rng_state()
    with torch.inference_mode():
        found = ess.jacobian_ess(model, x.clone())
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert found.item() == pytest.approx(dense_ess(model[0], x[0], 6), rel=0.01)


def test_too_little_memory_gives_a_warning_and_a_wide_error():
    with pytest.warns(UserWarning, match="raise memory"):
        ess.jacobian_ess(zoo.create_mixer("attention", dim=8), torch.randn(1, 12, 8), memory=1, error=0.001)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.mean(1), {}, r"must be \(B, L, width\)"),
        (lambda x: x.detach(), {}, "no gradient"),
        (lambda x: x.cumsum(1) * math.nan, {}, "not finite"),
        (lambda x: nn.functional.dropout(x).cumsum(1), {}, "Turn dropout off"),
        (nn.GRU(4, 4), {}, "batch_first=True"),
        (torch.tanh, {"cuts": [8]}, "out of range"),
        (torch.tanh, {"direction": "up"}, "direction must be"),
        (torch.tanh, {"mask": torch.ones(2, 7, dtype=torch.bool)}, "mask must be bool"),
        (torch.tanh, {"error": 5}, "error is a share"),
        (torch.tanh, {"x": torch.ones(2, 8, dtype=torch.long)}, "Embed ids first"),
        (torch.tanh, {"x": torch.ones(2, 8, 4).bfloat16()}, "needs float32 or float64"),
    ],
)
def test_mistakes_are_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        ess.jacobian_ess(function, **{"x": torch.randn(2, 8, 4)} | options)


class Tagger(nn.Module):
    """A user's model, whose GRU reads time first, has a state for each sample, and comes before attention."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 8), nn.GRU(8, 6)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        y = self.rnn(x.transpose(0, 1), x[None, :, 0, :6].contiguous())[0].transpose(0, 1)
        return self.attention(y, y, y, need_weights=False)[0]


def test_the_audit_finds_torchs_own_mixers_and_gives_them_only_totals(tmp_path):
    model, ids = Tagger(), torch.randint(9, (3, 12))
    ess.audit(model, ids, cuts=[5]).save(tmp_path / "ess.json")
    report = ess.Report.load(tmp_path / "ess.json")
    rows = report.summary()
    assert [(row["layer"], row["direction"]) for row in rows] == [
        ("rnn", "forward"),
        ("attention", "forward"),
        ("attention", "backward"),
    ]
    expected = [
        dense_ess(lambda z, x=x: model.rnn(z.transpose(0, 1), x[0, :6].repeat(1, len(z), 1))[0].transpose(0, 1), x, 5)
        for x in model.embed(ids).detach()
    ]
    assert [row["total"] for row in report.records()[:3]] == pytest.approx(expected, rel=1e-3)
    assert report.total() == pytest.approx((rows[0]["total"] + rows[1]["total"]) / 2)
    assert report.total(direction="backward") == pytest.approx(rows[2]["total"] / 2)
    assert all(map(math.isnan, [report.average(), report.max(), *report.interval(), rows[0]["entropy"]]))
    assert str(report).splitlines()[1].split() == ["layer", "direction", "Jacobian", "total", "95%"]
    assert all(parameter.requires_grad for parameter in model.parameters())
    report.save_html(tmp_path / "ess.html")
    assert "per channel, forward" not in (tmp_path / "ess.html").read_text(encoding="utf-8")


def test_a_total_never_enters_the_figures_per_channel():
    gla, x = zoo.create_mixer("gla", dim=8), torch.randn(2, 12, 8)
    both, alone = (
        ess.audit(nn.Sequential(gla, nn.GRU(8, 6, batch_first=True)), x, cuts=[6]),
        ess.audit(gla, x, cuts=[6]),
    )
    assert (both.average(), both.max(), both.interval()) == (alone.average(), alone.max(), alone.interval())
    assert both.total() == pytest.approx((alone.total() + both.jacobians[0].total()) / 2)


def test_method_jacobian_takes_layers_that_have_operators_with_their_masks():
    mixer, x = zoo.create_mixer("gla", dim=8), torch.randn(2, 16, 8)
    report = ess.audit(mixer, x, mask=(torch.arange(16) < 10).expand(2, -1), method="jacobian", seconds=0.1)
    assert report.measurements == []
    for row in report.records():
        assert row["total"] == pytest.approx(dense_ess(mixer, x[row["input"], :10], row["cut"]), rel=1e-3)
    assert len(report.records()) == 4


def test_a_model_with_no_known_layer_is_measured_whole():
    class Smoother(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    report = ess.audit(nn.Sequential(Smoother(), nn.Identity()), torch.randn(2, 10, 3), cuts=[5])
    assert [(row["layer"], row["total"]) for row in report.summary()] == [("Sequential", pytest.approx(3, rel=1e-4))]


def test_a_layer_that_cannot_be_measured_is_named_with_the_reason():
    class AcrossTheBatch(zoo.Mixer):
        def forward(self, x):
            return (x + x.mean(0)).cumsum(1)

    gla, x = zoo.create_mixer("gla", dim=8), torch.randn(2, 10, 8)
    assert "On one sample alone" in ess.audit(nn.Sequential(gla, AcrossTheBatch(8)), x).unmeasured["1"]
    slow = ess.audit(nn.Sequential(gla, nn.GRU(8, 8, batch_first=True)), x, seconds=0.01)
    assert "method=jacobian" in slow.unmeasured["1"]


def test_torchs_transformer_needs_its_batch_first_and_gets_its_padding_mask():
    x, mask = torch.randn(1, 12, 8, dtype=torch.float64), torch.arange(12)[None] < 9
    with pytest.raises(ValueError, match="batch_first=True"):
        ess.jacobian_ess(torch.nn.TransformerEncoderLayer(8, 2, 16).double(), x)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    stack = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).double()
    padded, alone = ess.jacobian_ess(stack, x, mask=mask, cuts=[4]), ess.jacobian_ess(stack, x[:, :9], cuts=[4])
    assert padded.item() == pytest.approx(alone.item(), rel=0.02)
