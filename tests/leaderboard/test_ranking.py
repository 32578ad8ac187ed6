import statistics

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from zoo.leaderboard import tables
from zoo.leaderboard.cells import cells_of
from zoo.leaderboard.ranking import clearly_beats, summarise
from zoo.leaderboard.records import Board, Summary
from zoo.leaderboard.suite import Suite


def summary(scores, metric="loss", examples=2000):
    mean, spread = statistics.mean(scores), statistics.stdev(scores)
    return Summary.model_construct(scores=scores, mean=mean, spread=spread, metric=metric, examples=examples)


@given(*[st.lists(st.integers(0, 50), min_size=2, max_size=6, unique=True)] * 2, st.integers(0, 100))
def test_a_win_is_significant_by_scipys_welch_test(one, other, lead):
    other = [loss + lead for loss in other]
    test = scipy.stats.ttest_ind(one, other, equal_var=False)
    if clearly_beats(summary(one), summary(other)):
        assert (test.statistic < 0, test.pvalue < 0.0501) == (True, True)
    else:  # whole degrees of freedom make ours a little stricter
        assert -test.statistic < 1.001 * scipy.stats.t.ppf(0.975, max(int(test.df), 1))


def test_seeds_that_agree_do_not_hide_a_small_test_set():
    better, worse = [0.91, 0.91, 0.91], [0.89, 0.89, 0.89]
    assert not clearly_beats(summary(better, "accuracy", 400), summary(worse, "accuracy", 400))
    assert clearly_beats(summary(better, "accuracy", 10_000), summary(worse, "accuracy", 10_000))


def board_of(accuracies, late_gain=0.0):
    """None stands for a seed that diverged."""
    cells = cells_of(Suite(name="x", mixers=list(accuracies), tasks=["recall"], lrs=[0.01]), [])
    board = {"suite": {"name": "x", "seeds": [0, 1, 2], "lrs": [0.01], "notes": []}, "runs": {}, "speeds": {}}
    for cell in cells:
        for job, accuracy in zip(cell.scored({}), accuracies[cell.mixer], strict=True):
            record = {"status": "diverged", "message": "Training diverged"}
            if accuracy is not None:
                record = {"status": "finished", "test": {"accuracy": accuracy, "examples": 2000}, "ess": {}}
                record |= {"validation": {"accuracy": accuracy, "loss": 1.0}, "seconds": 1}
                record |= {"params": 200 if cell.mixer == "m2" else 100, "hardware": "a CPU", "threads": 2}
                record["curve"] = [[80, accuracy - late_gain], [100, accuracy]]
            board["runs"][job.name] = record | {"job": job.title}
    board = Board(format=1, cells=[], **board)
    board.cells = summarise(cells, board)
    return board


def test_ties_are_not_wins_and_a_lucky_survivor_is_not_ranked():
    close = {"orchid": [0.92, 0.95, 0.98], "hyena": [0.90, 0.94, 0.96], "m2": [0.5, 0.51, 0.52], "gla": [1, 1, None]}
    board = board_of(close)
    assert [cell.ranks for cell in board.cells] == [(1, 2), (1, 2), (3, 3), None]
    assert [cell.params_matched for cell in board.cells] == [True, True, False, True]
    assert "**" not in tables.markdown_overview(board)
    assert "| gla | 100.0 ± 0.0 (2 seeds; diverged) |" in tables.markdown_overview(board)
    del close["hyena"]
    assert "| orchid | **95.0 ± 3.0** |" in tables.markdown_overview(board_of(close))


def test_a_noisy_mixer_does_not_outrank_a_steady_one():
    board = board_of({"orchid": [0.99, 0.99, 0.995], "hyena": [0.95, 0.96, 0.955], "gla": [0.2, 0.25, 0.99]})
    assert [tables.rank(cell).text for cell in board.cells] == ["1–2", "2–3", "1–3"]
    assert "**" not in tables.markdown_overview(board)


@pytest.mark.parametrize(("late_gain", "is_marked"), [(0.005, False), (0.02, True)])
def test_a_run_that_still_improves_is_marked(late_gain, is_marked):
    board = board_of({"orchid": [0.5, 0.6, 0.7]}, late_gain)
    assert tables.as_markdown(board).count("↗") == 3 * is_marked  # two tables and the note
