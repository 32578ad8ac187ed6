import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import zoo
from tests.helpers import TINY
from zoo.scoring.noise import standard_error, tally_by_example


@pytest.mark.parametrize("go_together", [False, True])
def test_the_standard_error_is_that_of_resampling_the_examples(go_together):
    draw = torch.Generator().manual_seed(0)
    is_right = (torch.rand(400, 1 if go_together else 20, generator=draw) < 0.7).expand(400, 20)
    is_scored = torch.arange(20) < torch.randint(0, 21, (400, 1), generator=draw)
    tallies = tally_by_example(F.one_hot(is_right.long()).float(), torch.where(is_scored, 1, -100))
    counts = (is_right & is_scored).sum(1).numpy(), is_scored.sum(1).numpy()
    resampled = stats.bootstrap(
        counts, lambda right, scored: right.sum() / scored.sum(), paired=True, n_resamples=2000, random_state=0
    )
    assert standard_error(tallies.tolist()) == pytest.approx(resampled.standard_error, rel=0.05)


def test_four_answers_to_an_example_halve_the_noise(in_tmp):
    test = zoo.train(**TINY | {"mixer": "gla", "task.queries": 4, "task.test_examples": 400}).test
    of_one_answer = (test["accuracy"] * (1 - test["accuracy"]) / test["examples"]) ** 0.5
    assert test["standard_error"] / of_one_answer == pytest.approx(0.5, rel=0.3)
