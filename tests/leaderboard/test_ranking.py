import statistics

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from zoo.leaderboard import formats, tables
from zoo.leaderboard.cells import cells_of
from zoo.leaderboard.ranking import clearly_beats, summarise
from zoo.leaderboard.records import Board, Summary
from zoo.leaderboard.suite import Suite


def summary(scores, metric="loss", examples=2000, **fields):
    mean, spread = statistics.mean(scores), statistics.stdev(scores)
    return Summary.model_construct(
        status="finished", scores=scores, mean=mean, spread=spread, metric=metric, examples=examples, **fields
    )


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


def test_examples_with_many_answers_tell_mixers_apart_by_their_measured_error():
    better, worse = [0.54, 0.54, 0.54], [0.52, 0.52, 0.52]
    for error, is_clear in [(None, False), (0.02, False), (0.004, True)]:
        cells = (summary(scores, "accuracy", 400, standard_error=error) for scores in (better, worse))
        assert clearly_beats(*cells) == is_clear


def board_of(accuracies, late_gain=0.0, endings=None, **test):
    """None stands for a seed that diverged. With `endings`, by mixer and seed, the runs were to converge."""
    budget, tasks = (
        "converge" if endings else "fixed",
        {"recall": {"trainer.max_steps": 100, "trainer.warmup_steps": 0}},
    )
    cells = cells_of(Suite(name="x", budget=budget, mixers=list(accuracies), tasks=tasks, lrs=[0.01]), [])
    board = {
        "suite": {"name": "x", "budget": budget, "seeds": [0, 1, 2], "lrs": [0.01], "notes": []},
        "runs": {},
        "speeds": {},
    }
    for cell in cells:
        for job, accuracy in zip(cell.scored({}), accuracies[cell.mixer], strict=True):
            record = {"status": "diverged", "message": "Training diverged"}
            if accuracy is not None:
                record = {"status": "finished", "test": {"accuracy": accuracy, "examples": 2000, **test}, "ess": {}}
                record |= {"validation": {"accuracy": accuracy, "loss": 1.0, "examples": 2000}, "seconds": 1}
                record |= {"params": 200 if cell.mixer == "m2" else 100, "hardware": "a CPU", "threads": 2}
                record["curve"] = [[step, accuracy - late_gain * (100 - step) / 20] for step in range(4, 101, 4)]
                record["ending"] = endings and endings[cell.mixer][job.config.seed]
            board["runs"][job.name] = record | {"job": job.title}
    board = Board(format=1, cells=[], **board)
    board.cells = summarise(cells, board)
    return board


def test_ties_are_not_wins_and_a_lucky_survivor_is_not_ranked():
    close = {"orchid": [0.92, 0.95, 0.98], "hyena": [0.90, 0.94, 0.96], "m2": [0.5, 0.51, 0.52], "gla": [1, 1, None]}
    board = board_of(close)
    assert [cell.ranks for cell in board.cells] == [(1, 2), (1, 2), (3, 3), None]
    assert [cell.params_matched for cell in board.cells] == [True, True, False, True]
    assert "**" not in formats.markdown_overview(board)
    assert "| gla | 100.0 ± 0.0 (2 seeds; diverged) |" in formats.markdown_overview(board)
    del close["hyena"]
    assert "| orchid | **95.0 ± 3.0** |" in formats.markdown_overview(board_of(close))


def test_a_noisy_mixer_does_not_outrank_a_steady_one():
    board = board_of({"orchid": [0.99, 0.99, 0.995], "hyena": [0.95, 0.96, 0.955], "gla": [0.2, 0.25, 0.99]})
    assert [tables.rank(cell).text for cell in board.cells] == ["1–2", "2–3", "1–3"]
    assert "**" not in formats.markdown_overview(board)


@pytest.mark.parametrize(("late_gain", "is_marked"), [(0.005, False), (0.02, True)])
def test_a_run_that_still_improves_is_marked(late_gain, is_marked):
    board = board_of({"orchid": [0.5, 0.6, 0.7]}, late_gain)
    assert formats.as_markdown(board).count("↗") == 3 * is_marked  # two tables and the note


def test_solved_cells_share_a_rank_and_one_that_met_the_cap_has_none():
    scores = {"gla": [1.0] * 3, "hyena": [0.99] * 3, "m2": [0.5, 0.51, 0.52], "orchid": [0.7, 0.71, 0.72]}
    endings = {"gla": ["solved"] * 3, "hyena": ["solved"] * 3, "m2": ["levelled off"] * 3}
    board = board_of(scores, endings=endings | {"orchid": ["levelled off", None, "levelled off"]})
    assert [cell.ranks for cell in board.cells] == [(1, 3), (1, 3), (4, 4), None]  # orchid is past m2, and may pass all
    overview = formats.markdown_overview(board)
    assert ("| gla | 100.0 ± 0.0 (4) |" in overview, "| orchid | 71.0 ± 1.0 ↗ |" in overview) == (True, True)


def test_a_run_that_a_hastier_rule_stopped_is_still_rising():
    scores, endings = {"gla": [0.8, 0.81, 0.82]}, {"gla": ["levelled off"] * 3}
    flat, rising = (board_of(scores, late_gain, endings).cells[0] for late_gain in (0, 0.05))
    assert (flat.improving, flat.ranks, rising.improving, rising.ranks) == (False, (1, 1), True, None)


def test_the_records_standard_error_decides_the_ranks():
    scores = {"gla": [0.51] * 3, "m2": [0.5] * 3}
    assert [cell.ranks for cell in board_of(scores).cells] == [(1, 2), (1, 2)]
    assert [cell.ranks for cell in board_of(scores, standard_error=0.002).cells] == [(1, 1), (2, 2)]


def test_no_mixer_wins_while_a_rival_is_still_rising():
    scores = {"gla": [0.8, 0.81, 0.82], "m2": [0.5, 0.51, 0.52], "orchid": [0.7, 0.71, 0.72]}
    level = dict.fromkeys(scores, ("levelled off",) * 3)
    assert "**81.0" in formats.markdown_overview(board_of(scores, endings=level))
    assert "**" not in formats.markdown_overview(board_of(scores, endings=level | {"orchid": [None] * 3}))
