import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import filelock
import pytest
from markdown_it import MarkdownIt

import zoo
from tests.helpers import LEVEL, board_in
from zoo.leaderboard import jobs

ZOO = [sys.executable, "-m", "zoo"]
PLUGIN = """
import torch, zoo

@zoo.register_mixer("{name}")
class Mine(zoo.Mixer):
    def __init__(self, dim, seq_len, causal=True):
        super().__init__(dim, seq_len, causal)
        self.linear = torch.nn.Linear(dim, dim)

    def forward(self, x):
        return {body}
"""


def plugin(folder, name, body="self.linear(x.cumsum(1))"):
    (folder / f"{name}.py").write_text(PLUGIN.format(name=name, body=body))
    return f"{name}.py"


@pytest.mark.parametrize("budget", ["converge", "fixed"])
def test_a_suite_tunes_on_validation_and_a_cells_command_gives_its_number(budget, suite, zoo_command, in_tmp):
    out, cells = suite(budget=budget)
    cell, runs = cells["hyena"], board_in(in_tmp / "board")["runs"].values()
    trials = {run["job"]: run for run in runs if "hyena" in run["job"] and "trial" in run["job"]}
    accuracies = {run["config"]["trainer"]["lr"]: run["validation"]["accuracy"] for run in trials.values()}
    assert (len(accuracies), accuracies[cell["lr"]]) == (2, max(accuracies.values()))
    assert not any("test" in run for run in trials.values())
    assert "8/8" in out
    assert 1 < cell["ess"]["forward"]["entropy"] < cell["ess"]["forward"]["tss"]
    assert cells["identity"]["ess"]["forward"]["entropy"] == 0
    assert cell["speed"]["peak_mib"] > cells["identity"]["speed"]["peak_mib"] > 0

    _, _, *words = shlex.split(cell["command"])
    code, out, _ = zoo_command(*words)
    results = sorted((json.loads(f.read_text()) for f in in_tmp.glob("runs/*/result.json")), key=lambda r: r["seed"])
    assert [result["test"]["accuracy"] for result in results] == pytest.approx(cell["scores"], abs=1e-6)
    assert (code, f"test {cell['mean']:.1%}" in out) == (0, True)


def test_a_users_mixer_gets_the_short_convolution_that_ours_have(suite, in_tmp):
    words = "mixers=[gla,mine,identity]", f"plugins=[{plugin(in_tmp, 'mine')}]"
    for more, taps in [((), "3"), (("model.short_conv=0",), "none")]:
        cells = suite(*words, *more, lrs=[1e-2], seeds=[0])[1]
        assert [cell["short_conv"] for cell in cells.values()] == ["3", taps, "none"]


def test_a_layer_with_its_own_options_names_its_plugin(suite, trained, in_tmp):
    hybrid = {"hybrid": {"mixer": [{"name": "mine", "causal": True}, "gla"]}}
    suite(f"plugins=[{plugin(in_tmp, 'mine')}]", mixers=hybrid, lrs=[1e-2], seeds=[0])
    assert [settings["plugins"] for settings in trained] == [["mine.py"]]


def test_the_data_file_alone_continues_and_a_new_mixer_trains_alone(suite, trained, in_tmp):
    first, second = plugin(in_tmp, "first"), plugin(in_tmp, "second")
    _, before = suite("add=first", f"plugins=[{first}]", lrs=[1e-2])
    shutil.rmtree(in_tmp / "board/runs")
    trained.clear()
    out, after = suite("add=[first,second]", f"plugins=[{first},{second}]", lrs=[1e-2])
    assert [settings["mixer"] for settings in trained] == ["second", "second"]
    assert "8 runs, of which 6 are done" in out
    assert all(after[mixer]["scores"] == cell["scores"] for mixer, cell in before.items())
    by_jacobian = after["second"]["ess"]["forward"]
    assert (by_jacobian.get("entropy"), by_jacobian["total"] > 1) == (None, True)
    assert after["second"]["speed"]["tokens_per_second"] > 0


def test_failures_are_marked_cells_and_only_the_machines_are_tried_again(suite, trained, in_tmp):
    bodies = {"nan": "self.linear(x) / 0", "greedy": "x + x.new_empty(2**55).sum()", "buggy": "x.nothing"}
    words = [f"plugins=[{','.join(plugin(in_tmp, *item) for item in bodies.items())}]"]
    out, cells = suite(*words, mixers=[*bodies, "identity"])
    assert [cell["status"] for cell in cells.values()] == ["diverged", "out of memory", "failed", "finished"]
    assert "buggy, failed: AttributeError" in out
    trained.clear()
    suite(*words, mixers=[*bodies, "identity"])
    assert {settings["mixer"] for settings in trained} == {"greedy", "buggy"}


def test_a_run_that_another_process_holds_is_left_to_it(suite, in_tmp):
    fields = {"mixers": ["identity"], "lrs": [1e-2]}
    suite("seeds=0", **fields)
    (run,) = (in_tmp / "board/runs").iterdir()
    (run / "result.json").unlink()
    (in_tmp / "board/leaderboard.json").unlink()
    with filelock.FileLock(run / ".lock"):
        out, cells = suite(**fields)
    cell = cells["identity"]
    assert (cell["status"], len(cell["scores"]), (run / "result.json").exists()) == ("busy", 1, False)
    assert (cell["speed"], "not timed yet" in out) == ({}, True)
    cell = suite(**fields)[1]["identity"]
    assert (cell["status"], cell["speed"]["tokens_per_second"] > 0) == ("finished", True)


def test_a_plugin_that_changes_midway_does_not_join_the_cell(suite, in_tmp, monkeypatch):
    file, keep = plugin(in_tmp, "mine"), jobs.keep
    monkeypatch.setattr(jobs, "keep", lambda *given: (keep(*given), plugin(in_tmp, "mine", "2 * self.linear(x)")))
    out, cells = suite(f"plugins=[{file}]", mixers=["mine"], lrs=[1e-2])
    assert (cells["mine"]["status"], len(cells["mine"]["scores"])) == ("failed", 1)
    assert "changed while the suite ran" in out


def test_a_failed_timing_is_shown_and_tried_again(suite, monkeypatch):
    fields = {"mixers": ["identity"], "lrs": [1e-2], "seeds": [0]}
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "peak_mib", lambda *_: [0] * 2**60)
        assert "identity, no speed: MemoryError" in suite(**fields)[0]
    assert suite(**fields)[1]["identity"]["speed"]["tokens_per_second"] > 0
    assert ["Timing" in suite(*words, **fields)[0] for words in ([], ["retime=true"])] == [False, True]


def test_a_suite_without_any_score_fails(zoo_command, in_tmp, own_registries):
    words = ["mixers=[buggy]", f"plugins=[{plugin(in_tmp, 'buggy', 'x.nothing')}]"]
    code, out, errors = zoo_command("leaderboard", "suite=smoke", *words)
    assert (code, "buggy, failed: AttributeError" in out, "No mixer has a score" in errors) == (2, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_a_run_that_kills_its_process_is_a_marked_cell(suite, in_tmp, launcher):
    file = plugin(in_tmp, "fatal", "__import__('os')._exit(137)")
    words = f"plugins=[{file}] hydra/launcher={launcher}"
    out, cells = suite(*words.split(), mixers=["fatal", "identity"], lrs=[1e-2], seeds=[0])
    assert [cell["status"] for cell in cells.values()] == ["killed", "finished"]
    assert "fatal, killed: Its process died" in out


def test_names_stay_text(suite, in_tmp):
    name = '=1+1 <script>alert("é")</script> $x_$ | [b]'
    out, _ = suite(mixers={name: {"mixer": "identity"}}, lrs=[1e-2], notes=["<img src=x>"])
    page, markdown = ((in_tmp / f"board/leaderboard.{form}").read_text(encoding="utf-8") for form in ("html", "md"))
    assert name in out
    assert (page.count("<script>"), "<img src=x>" in page, "&lt;script&gt;alert" in page) == (1, False, True)
    assert r"\<script\>" in markdown
    with (in_tmp / "board/leaderboard.csv").open(encoding="utf-8-sig", newline="") as stream:
        assert [row["mixer"] for row in csv.DictReader(stream)] == [f"'{name}"]


def test_listing_runs_nothing(zoo_command, in_tmp):
    code, out, _ = zoo_command("leaderboard", "suite=smoke", "list=true")
    assert (code, out.count("to do"), list(in_tmp.iterdir())) == (0, 28, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a suite"),
        ("suite=smok", "Did you mean 'smoke'"),
        ("suite=missing.yaml", "Cannot read"),
        ("suite=smoke mixers=[orchd]", "Did you mean 'orchid'"),
        ("suite=smoke tasks=[mqar]", "Unknown task of this suite"),
        ("suite=smoke seed=1", "Did you mean 'seeds'"),
        ("suite=smoke lrs=[0]", "lrs.0 is not right"),
        ("suite=smoke seeds=[]", "seeds is not right"),
        ("suite=smoke trainer=quick", "trainer.OPTION"),
        ("suite=smoke list=maybe", "list cannot be"),
        ("suite=smoke trainer.lr=0.1", "Use lrs="),
        ("suite=smoke budget=fixed", "same number of steps"),
        ("suite=smoke trainer.schedule=cosine", "add budget=fixed"),
        ("suite=cpu tasks=[ncrna]", "needs ncrna.path="),
        ("suite=cpu tasks=[recall-40] mixers=[s4d]", "Add skip=null"),
        ("suite=smoke skip={recall:[hyna]}", "Did you mean 'hyena'"),
        ("suite=smoke recall.vocab=7", "orchid on recall: .*vocab must be even"),
        ("suite=smoke hydra/launcher=jobli", "Did you mean 'joblib'"),
        ("suite=smoke hydra/launcher=joblib hydra.launcher.njobs=2", "hydra.launcher.n_jobs"),
        ("suite=unfair.yaml", "all mixers share the backbone"),
        ("suite=smoke out=damaged", "is damaged"),
        ("suite=smoke out=other", "holds the suite cpu"),
    ],
)
def test_bad_input_is_named_before_any_work(words, message, zoo_command, in_tmp):
    (in_tmp / "unfair.yaml").write_text("mixers: {orchid: {model: {depth: 9}}}\ntasks: recall")
    other = {"format": 1, "suite": {"name": "cpu"}, "cells": [], "speeds": {}, "runs": {}}
    for folder, content in (("damaged", "{"), ("other", json.dumps(other))):
        (in_tmp / folder).mkdir()
        (in_tmp / folder / "leaderboard.json").write_text(content)
    code, _, errors = zoo_command("leaderboard", *words.split())
    assert code == 2
    assert re.search(message, errors)
    assert not list(in_tmp.rglob("config.yaml"))


@pytest.mark.slow
def test_smoke_killed_halfway_ends_like_an_unbroken_run_through_joblib(in_tmp):
    command, alone = [*ZOO, "leaderboard", "suite=smoke"], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "out=killed"], stdout=subprocess.PIPE, text=True, env=alone) as process:
        next(line for line in process.stdout if line.startswith("14/28"))
        while len(list(in_tmp.glob("killed/runs/*/checkpoint.pt"))) < 15:  # inside a run
            assert process.poll() is None
        process.kill()
    assert "of which 14 are done" in subprocess.check_output([*command, "out=killed"], text=True, env=alone)
    subprocess.run(
        [*command, "out=un broken", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], check=True, env=alone
    )
    killed, unbroken = ([c["scores"] for c in board_in(in_tmp / out)["cells"]] for out in ("killed", "un broken"))
    assert killed == unbroken
    assert len({score for scores in killed for score in scores}) > 7


def test_a_note_stays_under_the_tables(suite, in_tmp):
    for words in (["note=JPEG copies, <not> the originals"], []):
        out, _ = suite(*words, mixers=["identity"], lrs=[1e-2], seeds=[0], notes="The suite's own.")
        assert "The suite's own.\nJPEG copies, <not> the originals" in out
    assert "JPEG copies" in (in_tmp / "board/leaderboard.csv").read_text(encoding="utf-8")
    assert "JPEG copies, &lt;not&gt; the originals" in (in_tmp / "board/leaderboard.html").read_text(encoding="utf-8")


def test_text_at_the_start_of_a_line_is_no_markup(suite, in_tmp):
    labels = ["1. huge", "- odd", "# hash", "2) two"]
    mixers = {"identity": None} | {label: {"mixer": "gla", "mixer.heads": 5 + 2 * n} for n, label in enumerate(labels)}
    suite(mixers=mixers, lrs=[1e-2], seeds=[0], notes=["# Title", "+ plus"])
    page = MarkdownIt().render((in_tmp / "board/leaderboard.md").read_text(encoding="utf-8"))
    assert all(f"<p>{label}, failed" in page for label in labels)
    assert "<li># Title</li>\n<li>+ plus</li>" in page


@pytest.mark.parametrize("field", ["status", "job", "seconds", "validation", "test", "params", "curve", "ess"])
def test_a_record_that_lacks_a_field_is_named(field, suite, zoo_command, in_tmp):
    suite(mixers=["identity"], lrs=[1e-2], seeds=[0])
    board = board_in(in_tmp / "board")
    ((name, record),) = board["runs"].items()
    del record[field]
    (in_tmp / "board/leaderboard.json").write_text(json.dumps(board))
    code, _, errors = zoo_command("leaderboard", "suite=tiny.yaml", "out=board")
    assert (code, errors.count("\n"), f"damaged (runs.{name}" in errors, field in errors) == (2, 1, True, True)


def test_a_changed_default_trains_again(suite, trained, monkeypatch):
    fields = {"mixers": ["hyena"], "lrs": [1e-2], "seeds": [0]}
    before = suite(**fields)[1]["hyena"]["params"]
    monkeypatch.setitem(zoo.mixers.Hyena.__init__.__kwdefaults__, "filter_width", 8)
    assert suite(**fields)[1]["hyena"]["params"] < before
    assert len(trained) == 2


def test_a_plugins_changed_data_trains_again(suite, trained, in_tmp):
    (in_tmp / "level.py").write_text(LEVEL)
    fields = {"mixers": ["identity"], "tasks": ["level"], "lrs": [1e-2], "settings": {"trainer.max_steps": 2}}
    losses = []
    for level in ("1", "1", "100", "1"):
        (in_tmp / "level.txt").write_text(level)
        losses.append(suite("plugins=[level.py]", **fields)[1]["identity"]["mean"])
    assert losses[0] == losses[1] == losses[3] < losses[2] / 100
    assert len(list(in_tmp.glob("board/runs/*/result.json"))) == 4


def test_a_skipped_cell_is_timed_and_not_trained(suite, trained, in_tmp):
    fields = {"budget": "fixed", "lrs": [3e-2], "skip": {"recall": ["hyena"]}}
    out, cells = suite(**fields)
    assert {settings["mixer"] for settings in trained} == {"identity"}
    assert (cells["hyena"]["status"], cells["hyena"]["scores"]) == ("skipped", [])
    assert cells["hyena"]["speed"]["step_ms"] > 0
    assert re.search(r"hyena +skipped: .+ a run", out)
    assert len(suite("skip=null", **fields)[1]["hyena"]["scores"]) == 2
