import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ess
from tests.helpers import VARIANTS, build, randn

DIRECTIONS = ["forward", "backward"]


def one_svd_per_cut(matrix, direction, tol=None):
    counts = []
    for cut in range(1, matrix.shape[-1]):
        block = matrix[..., cut:, :cut] if direction == "forward" else matrix[..., :cut, cut:]
        values = np.linalg.svd(block.detach().numpy(), compute_uv=False)
        p = values / values.sum(-1, keepdims=True).clip(1e-300)
        entropy = np.exp(-(p * np.log(p.clip(1e-300))).sum(-1)) * (values[..., 0] > 0)
        counts.append(entropy if tol is None else (values > tol).sum(-1))
    return torch.tensor(np.stack(counts, -1), dtype=torch.float64)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_mixer_equals_one_svd_per_cut(variant, direction):
    mixer = build(variant)
    for op, _ in mixer.realize(randn(2, 23, 8)).branches.values():
        expected = one_svd_per_cut(op.dense(), direction)
        sends_nothing = variant.startswith("identity") or (mixer.causal and direction == "backward")
        assert expected.max() == 0 if sends_nothing else expected.min() > 0.999
        assert_same(ess.entropy_ess(op, direction=direction), expected)
        assert_same(ess.entropy_ess(op, direction=direction, cuts=[20, 3, 4, 3]), expected[..., [19, 2, 3, 2]])
        assert_same(ess.tolerance_ess(op, direction=direction), one_svd_per_cut(op.dense(), direction, 1e-3))
        assert (ess.tolerance_ess(op, tol=1e-9, direction=direction) <= ess.tss(op, direction=direction)).all()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_padding_counts_for_nothing(variant, direction):
    mixer, x, mask = build(variant), randn(4, 14, 8), torch.zeros(4, 14, dtype=torch.bool)
    spans = [(0, 9), (5, 14), (2, 13)]
    for row, (start, end) in enumerate(spans):
        mask[row, start:end] = True
    mask[2, 6] = False
    op = mixer.realize(x, mask=mask).branches["main"][0]
    for metric in (ess.entropy_ess, ess.tss):
        expected = torch.full((4, op.groups, 13), torch.nan, dtype=torch.float64)
        for row, (start, end) in enumerate(spans):
            alone = mixer.realize(x[None, row, start:end], mask=mask[None, row, start:end] if row == 2 else None)
            expected[row, :, start : end - 1] = metric(alone.branches["main"][0], direction=direction)[0]
        assert_same(metric(op, direction=direction), expected)
    assert_same(
        ess.entropy_ess(op, direction=direction)[2, :, 2:12], one_svd_per_cut(op.dense(), direction)[2, :, 2:12]
    )


def test_known_values():
    matrix = torch.zeros(4, 4)
    matrix[2, 0], matrix[3, 1] = 3, 1
    assert ess.entropy_ess(matrix, cuts=[2]).tolist() == pytest.approx([1.7547653506])
    assert ess.entropy_ess(1e-9 * matrix, cuts=2).item() == pytest.approx(1.7547653506)
    assert [ess.tolerance_ess(matrix, tol=tol, cuts=[2]).item() for tol in (0.5, 2, 4)] == [2, 1, 0]
    assert ess.tolerance_ess(matrix, tol=0.5, relative=True, cuts=[2]).item() == 1

    def ranks(op):
        return ess.tolerance_ess(op, tol=1e-9).flatten().tolist()

    def capped(rank):
        return [min(rank, cut, 30 - cut) for cut in range(1, 30)]

    n = torch.arange(30, dtype=torch.float64)
    assert ranks(torch.ones(30, 30).tril() / (n[:, None] + 1)) == capped(1)
    assert ranks(ess.Convolution(1 + torch.rand(1, 6, dtype=torch.float64), length=30)) == capped(5)
    assert ranks(ess.Convolution((0.9**n + 0.5**n + (-0.7) ** n)[None])) == capped(3)
    assert ranks(ess.Recurrence(*randn(2, 1, 1, 30, 7), torch.zeros(1, 1, 1, 1))) == capped(7)


def test_theoretical_state_sizes():
    def sizes(variant, direction="forward"):
        return ess.tss(build(variant).realize(randn(1, 9, 8)).branches["main"][0], direction=direction)[0, 0].tolist()

    assert sizes("attention") == sizes("hyena") == sizes("orchid") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert sizes("m2", "backward") == [8, 7, 6, 5, 4, 3, 2, 1]
    assert sizes("attention-window=5-short_conv=3") == [1, 2, 3, 4, 4, 4, 4, 4]
    assert (sizes("mamba"), sizes("gla"), sizes("gla", "backward")) == ([16] * 8, [2] * 8, [0] * 8)


@given(length=st.integers(2, 24), size=st.integers(1, 6), decay=st.sampled_from([0, 0.1, 3]), seed=st.integers(0, 99))
def test_the_bounds_of_a_recurrence(length, size, decay, seed):
    torch.manual_seed(seed)
    op = ess.Recurrence(*randn(2, 1, 2, length, size), -decay * randn(1, 2, length, size).abs(), causal=False)
    cuts = torch.arange(1, length, dtype=torch.float64)
    for direction in DIRECTIONS:
        entropy, rank = ess.entropy_ess(op, direction=direction), ess.tolerance_ess(op, tol=0, direction=direction)
        assert_same(entropy, one_svd_per_cut(op.dense(), direction))
        assert (entropy >= 1 - 1e-9).all()
        assert (entropy <= torch.minimum(cuts, length - cuts).clamp(max=size) + 1e-9).all()
        assert (ess.tolerance_ess(op, tol=0.1, direction=direction) <= rank).all()
        assert (
            ess.tolerance_ess(op, tol=1e-6, direction=direction) <= ess.causal_ess(op, tol=1e-12, direction=direction)
        ).all()


@given(length=st.integers(2, 16), scale=st.floats(1e-20, 1e20), seed=st.integers(0, 99))
def test_the_bounds_and_symmetries_of_any_matrix(length, scale, seed):
    torch.manual_seed(seed)
    matrix, cuts = randn(2, 1, 3, length, length), torch.arange(1, length, dtype=torch.float64)
    entropy = ess.entropy_ess(matrix)
    assert entropy.shape == (2, 1, 3, length - 1)
    assert ((entropy >= 1 - 1e-9) & (entropy <= torch.minimum(cuts, length - cuts) + 1e-9)).all()
    assert_same(ess.entropy_ess(scale * matrix), entropy)
    assert_same(ess.entropy_ess(matrix.mT, direction="backward"), entropy)


def test_decays_from_none_to_total():
    log_decay = torch.tensor([0, 0, 0, -1e-3, -5, -1e30, -torch.inf]).double()[torch.randint(7, (1, 3, 40, 5))]
    op = ess.Recurrence(*randn(2, 1, 3, 40, 5), log_decay)
    assert_same(ess.entropy_ess(op), one_svd_per_cut(op.dense(), "forward"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_recurrence_with_more_cuts_than_one_piece_holds(direction, monkeypatch):
    monkeypatch.setattr("ess.spectra.exact.CUTS_AT_ONCE", 7)
    op = ess.Recurrence(*randn(2, 2, 3, 30, 4), -randn(2, 3, 30, 4).abs(), causal=False)
    assert_same(ess.entropy_ess(op, direction=direction), one_svd_per_cut(op.dense(), direction))


def test_causal_ess_measures_the_map_to_the_state():
    key, decay = randn(9, 4), torch.rand(9, 4, dtype=torch.float64)
    op = ess.Recurrence(torch.zeros(1, 1, 9, 4), key[None, None], decay.log()[None, None])
    matrix = torch.zeros(10, 10, dtype=torch.float64)
    matrix[6:, :6] = torch.stack([key[j] * decay[j + 1 : 6].prod(0) for j in range(6)], dim=1)
    assert_same(ess.causal_ess(op, cuts=[6])[0, 0], ess.entropy_ess(matrix, cuts=[6]))
    assert ess.entropy_ess(op).max() == 0  # nothing reads that state


@pytest.mark.parametrize("mode", ["causal", "circular", "bidirectional"])
@pytest.mark.parametrize("taps", [1, 5, 31])
def test_a_convolution_is_the_matrix_of_fft_conv(mode, taps):
    from zoo.ops import fft_conv

    kernel, (u, pre, post) = randn(2, 3, taps), randn(3, 2, 3, 12)
    op = ess.Convolution(kernel, mode=mode, pre_gate=pre, post_gate=post)
    assert_same((op.dense() @ u[..., None])[..., 0], fft_conv(u, kernel, mode=mode, pre_gate=pre, post_gate=post))
    assert_same(ess.entropy_ess(op, direction="backward"), one_svd_per_cut(op.dense(), "backward"))


def test_the_memory_budget_splits_the_work_or_refuses_it():
    op = ess.Convolution(randn(7, 40))
    assert_same(ess.entropy_ess(op, memory=40_000), ess.entropy_ess(op))
    with pytest.raises(ValueError, match=r"needs [\d,.]+ MB, and the budget is"):
        ess.entropy_ess(ess.Convolution(randn(1, 10**6)), cuts=[500_000])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: ess.entropy_ess(op, cuts=[0]), "cut 0 is out of range"),
        (lambda op: ess.entropy_ess(op, cuts=[5]), "cuts run from 1 to 4"),
        (lambda op: ess.entropy_ess(op, cuts=[1.5]), "whole positions"),
        (lambda op: ess.entropy_ess(op, direction="back"), "'forward' or 'backward'"),
        (lambda op: ess.entropy_ess(op[1:]), r"\(\.\.\., L, L\) tensor"),
        (lambda op: ess.entropy_ess(op * torch.nan), "not finite"),
        (lambda op: ess.tolerance_ess(op, tol=-1), "at least 0"),
        (lambda op: ess.causal_ess(ess.Dense(op)), "needs the state of a Recurrence"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(5, 5))
