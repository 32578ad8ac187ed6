"""The stopping rule, on curves that are written down, simulated and recorded."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import stopping as benchmark
from zoo.leaderboard.board import read_board
from zoo.scoring.metrics import ACCURACY, LOSS, MICRO_F1, RMSE
from zoo.settings.schema import TrainerOptions
from zoo.training.stopping import ending, history_of, is_at_guessing, stopping_step
from zoo.training.trend import trend_of

BASELINE = {"examples": 400, "guessing": 0.5}


def history(scores, metric=ACCURACY):
    return history_of(enumerate(map(float, scores), start=1), metric)


def stop(scores, metric=ACCURACY, patience=4):
    return stopping_step(history(scores, metric), TrainerOptions(patience=patience, warmup_steps=0), BASELINE)


def test_the_trend_is_scipys_line_and_finds_the_noise():
    scores = 0.5 + 0.001 * np.arange(300) + np.random.default_rng(0).normal(0, 0.02, 300)
    trend, line = trend_of(scores.tolist()), stats.linregress(np.arange(300), scores)
    assert (trend.slope, trend.slope_error) == pytest.approx((line.slope, line.stderr * stats.t.ppf(0.975, 298)))
    assert trend.noise == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(("patience", "validations"), [(1, 3), (2, 3), (8, 9)])
@pytest.mark.parametrize(("metric", "score"), [(ACCURACY, 0.7), (ACCURACY, 1), (MICRO_F1, 0.7), (LOSS, 0), (RMSE, 1e9)])
def test_a_score_that_does_not_move_stops_after_the_patience(metric, score, patience, validations):
    assert stop([score] * 20, metric, patience) == validations


@pytest.mark.parametrize(
    ("metric", "start", "change", "stops"),
    [
        (ACCURACY, 0.7, 0.0002, True),  # 0.8 points in ten patiences
        (ACCURACY, 0.7, 0.0003, False),
        (ACCURACY, 0.98, 0.0001, False),  # much of what is left
        (ACCURACY, 0.7, -0.002, True),
        (RMSE, 1000, -0.4, True),
        (RMSE, 1000, -0.6, False),
        (LOSS, 2, -0.002, False),
        (LOSS, 2, 0.1, True),
    ],
)
def test_a_smooth_curve_stops_unless_it_will_gain_a_margin(metric, start, change, stops):
    assert (stop(start + change * np.arange(30), metric) is not None) == stops


def test_more_noise_and_more_patience_stop_later():
    noise = np.random.default_rng(0).normal(size=(21, 300))

    def median_stop(deviation, patience):
        return np.median([stop(0.7 + deviation * run, patience=patience) for run in noise])

    assert median_stop(0.0001, 4) < median_stop(0.001, 4) < median_stop(0.01, 4) < median_stop(0.01, 12)


@pytest.mark.parametrize(
    ("metric", "score", "baseline"), [(ACCURACY, 0.65, {"guessing": 0.5}), (RMSE, 0.9, {"baseline_rmse": 1})]
)
def test_what_is_luck_on_few_answers_is_learning_on_many(metric, score, baseline):
    scores = history([score], metric)
    assert is_at_guessing(scores, baseline | {"examples": 40})
    assert not is_at_guessing(scores, baseline | {"examples": 400})
    assert not is_at_guessing(scores, baseline | {"examples": 40}, targets_per_example=10)


@pytest.mark.parametrize(
    ("scores", "how"),
    [
        ([0.22, 0.25, 0.21], "at guessing"),
        ([0.2, 0.3, 0.4], None),
        ([0.72, 0.75, 0.71], "nearly flat"),
        ([0.70, 0.72, 0.73], None),
        ([0.7] * 2, None),
        ([0.7] * 3, "levelled off"),
        ([0.7, 0.995], "solved"),
    ],
)
def test_how_a_run_stands_at_its_cap(scores, how):
    assert ending(history(scores), TrainerOptions(patience=2, warmup_steps=0, target_accuracy=0.99), BASELINE) == how


@pytest.mark.parametrize("metric", [ACCURACY, RMSE], ids=lambda metric: metric.name)
def test_simulated_runs_go_on_while_they_gain_and_stop_when_flat(metric):
    rows = benchmark.simulate(metric, examples=400, patience=8, count=40, seed=2)
    trend, best_score = ({row["shape"]: row for row in rows if row["rule"] == rule} for rule in benchmark.RULES)
    # Until its leap, a plateau above guessing is a flat run.
    visible = ["saturating", "power law", "slow linear", "leap from guessing"]
    assert benchmark.share_stopped_too_early([trend[shape] for shape in visible]) <= 0.05
    assert benchmark.share_stopped_too_early([best_score[shape] for shape in visible]) > 0.2
    assert trend["random labels"]["stopped"] <= 2
    assert min(trend["flat"]["stopped"], trend["overfitting"]["stopped"]) >= 20


def test_a_real_run_that_was_stopped_while_it_climbed_goes_on():
    # Orchid on CIFAR-10, where the best score had gained under a point in six validations.
    percent = [31.0, 34.9, 38.0, 39.2, 41.7, 44.3, 44.6, 46.6, 47.6, 48.6, 48.9, 49.2, 49.4, 50.1, 50.8, 50.8, 51.2]
    percent += [51.1, 51.9, 52.3, 52.6, 53.4, 53.4, 53.7, 54.0, 54.2, 54.7, 54.4, 54.8, 55.2, 55.6, 55.4, 55.5]
    assert stop([score / 100 for score in percent], patience=6) is None


def test_the_replay_finds_the_recorded_runs_that_stayed_at_guessing():
    rows = benchmark.replay(read_board(benchmark.RESULTS / "cpu"))
    assert {row["rule_says"] for row in rows if row["ending"] == "at guessing"} == {"at guessing"}
