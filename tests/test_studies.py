"""The studies' statistics, and that each study runs, at a size where its findings mean nothing."""

import json
from importlib import import_module

import numpy as np
import pytest
from scipy import stats

from benchmarks.studies.inference import bootstrap, claim, lead, mean_of, spearman
from tests.helpers import write_text

rng = np.random.default_rng(0)
CAUSE, NOISE, OTHER_NOISE = rng.normal(size=(3, 200))


def test_spearman_with_ties_and_with_a_control():
    x, y = (CAUSE + NOISE).round(), CAUSE + OTHER_NOISE
    (_, xy, xz), (_, _, yz), _ = stats.spearmanr([x, y, CAUSE], axis=1).statistic
    assert spearman(x, y) == pytest.approx(xy)
    assert spearman(x, y, CAUSE) == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))


def test_a_claim_needs_its_whole_interval():
    def answer(*columns):
        return claim(bootstrap(lead, np.stack(columns, axis=1)[:60]))["answer"]

    assert answer(CAUSE, NOISE, CAUSE + OTHER_NOISE) == "supported"
    assert answer(NOISE, CAUSE, CAUSE + OTHER_NOISE) == "not supported"
    assert answer(NOISE, OTHER_NOISE, CAUSE) == "undecided"
    assert mean_of([1, 2, 6])["interval"] == pytest.approx(list(stats.ttest_1samp([1, 2, 6], 0).confidence_interval()))


def test_repeated_rows_of_one_run_do_not_narrow_an_interval():
    once, repeated = bootstrap(np.mean, CAUSE[:30, None]), bootstrap(np.mean, CAUSE[:30, None, None].repeat(9, 1))
    assert repeated["interval"] == pytest.approx(once["interval"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prediction", "collapse", "initialisation", "shrinking", "hybrids", "modulation"])
def test_a_study_runs_and_continues_from_its_data_file(name, in_tmp, monkeypatch, capsys):
    text = write_text(in_tmp / "text.txt", lines=300)
    text.write_text(text.read_text(encoding="utf-8").replace("\n", ". ").replace("nothing", "and"), encoding="utf-8")
    monkeypatch.setattr("sys.argv", [name, "--scale", "smoke", *["--text", "text.txt"] * (name == "modulation")])
    monkeypatch.setattr("benchmarks.studies.inference.RESAMPLES", 20)
    study = import_module(f"benchmarks.studies.{name}")
    study.main()
    file = in_tmp / "studies" / f"{name}-smoke.json"
    first = json.loads(file.read_text())
    assert len(first["rows"]) > 2 < len(first["findings"])
    assert file.with_suffix(".png").stat().st_size > 10_000
    capsys.readouterr()
    study.main()
    assert "done:" not in capsys.readouterr().out
    assert json.loads(file.read_text()) == first
