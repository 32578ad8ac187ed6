"""`zoo bench`. A clock that only the test's mixers move makes their times exact."""

import csv
import math
import sys

import pytest
import torch

import zoo
from zoo.bench import phases
from zoo.bench.figure import draw
from zoo.bench.measure import Pace, forecast_seconds, with_probes
from zoo.bench.rows import Row
from zoo.utils import profiling, system
from zoo.utils.errors import is_out_of_memory

PLUGIN = """
import torch
import zoo

@zoo.register_mixer("mine")
class Mine(zoo.Mixer):
    def __init__(self, dim, seq_len, causal=True):
        super().__init__(dim, seq_len, causal)
        self.linear, self.unused = torch.nn.Linear(dim, dim), torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.linear(x).cumsum(1)
"""


@pytest.fixture
def bench(zoo_command, in_tmp, own_registries):
    def run(*words):
        code, out, errors = zoo_command("bench", "model.dim=16", "seconds=0.01", "trainer.device=cpu", *words, "out=b")
        assert code == 0, errors
        rows = csv.DictReader((in_tmp / "b/bench.csv").read_text(encoding="utf-8").splitlines())
        return {(row["mixer"], row["phase"], int(row["length"])): row for row in rows}, out

    return run


@pytest.fixture
def calls(monkeypatch, own_registries):
    """Register `clocked`, which takes `ms` for each position to the `power`, and return the calls that it gets."""
    seconds, calls = [0.0], []
    monkeypatch.setattr(profiling, "time", type("Clock", (), {"perf_counter": lambda: seconds[0]}))

    @zoo.register_mixer("clocked")
    class Clocked(zoo.Mixer):
        def __init__(self, dim, seq_len, causal=True, ms: float = 1, power: int = 1, fault: str = "", tag: str = ""):
            super().__init__(dim, seq_len, causal)
            self.ms, self.power, self.fault, self.weight = ms, power, fault, torch.nn.Parameter(torch.ones(dim))

        def forward(self, x):
            calls.append((self.ms, x.shape[1]))
            seconds[0] += self.ms * x.shape[1] ** self.power / 1000
            if self.fault == "memory" and x.shape[1] > 8:
                torch.empty(2**50)
            if self.fault == "late" and calls.count(calls[-1]) > 2:
                raise KeyError("late")
            return x * self.weight * (torch.nan if self.fault == "nan" else 1)

        def step(self, x, state=None, mask=None):
            return self(x) + (self.fault == "step"), x.clone() if state is None else state

    return calls


def test_built_in_mixers_and_a_plugin_get_a_table_and_a_figure(bench, in_tmp):
    (in_tmp / "mine.py").write_text(PLUGIN)
    rows, out = bench("mixers=[orchid,m2,mine]", "plugins=[mine.py]", "lengths=[32,8]", "mixer.backend=torch")
    assert len(rows) == 18
    for (mixer, phase, _), row in rows.items():
        if mixer == "orchid" and phase != "training":
            assert (row["status"], row["ms"], "causal_orchid" in row["note"]) == ("cannot decode", "", True)
        else:
            assert (row["status"], float(row["ms"]) > 0, float(row["peak_mib"]) > 0) == ("timed", True, True)
    assert [rows["m2", phase, 8]["causal"] for phase in ("training", "decoding")] == ["False", "True"]
    assert "filter_decay=[0.0,1.0]" in rows["orchid", "training", 8]["options"]  # the preset of `zoo train`
    assert rows["mine", "training", 8]["params"] == str(16 * 17 + 2)
    assert "6/6  decoding at length 32" in out
    assert (in_tmp / "b/bench.pdf").read_bytes().startswith(b"%PDF")
    assert (in_tmp / "b/bench.png").stat().st_size > 20_000


def test_times_are_of_a_pass_or_of_one_decoded_position(bench, calls):
    rows, _ = bench("mixers=[clocked]", "mixer.ms=2", "lengths=[16,64]", "tokens=64")
    figures = {
        key[1:]: [float(row[name]) for name in ("batch_size", "ms", "us_per_token")] for key, row in rows.items()
    }
    assert figures["training", 16] == figures["prompt", 16] == [4, 32, 500]
    assert figures["training", 64] == [1, 128, 2000]
    assert (figures["decoding", 16], figures["decoding", 64]) == ([4, 2, 500], [1, 2, 2000])


def test_the_memory_of_decoding_includes_the_state(bench, calls):
    rows, _ = bench("mixers=[clocked]", "mixer.ms=0.001", "lengths=16384", "phases=decoding")
    assert float(rows["clocked", "decoding", 16384]["peak_mib"]) == pytest.approx(16384 * 16 * 4 / 2**20, rel=0.01)


@pytest.mark.parametrize(("length", "furthest"), [(64, 64 + 256), (8192, 8192 + 1024)])
def test_decoding_stays_near_the_prompts_end_and_seldom_returns_to_it(length, furthest, monkeypatch):
    monkeypatch.setattr(phases, "DECODING_SECONDS", math.inf)
    mixer, positions = zoo.create_mixer("identity", dim=2), []
    work = phases.decoding(mixer, torch.randn(1, length, 2), torch.float32)
    mixer.register_forward_hook(
        lambda _, args, kwargs, y: positions.append(kwargs["slot"].state.position), with_kwargs=True
    )
    for _ in range(2048 // work.positions):
        work.call()
    assert min(positions) == length + 1
    assert max(positions) == furthest


def test_mixers_take_turns(bench, calls):
    bench("mixers=[clocked,{name:clocked,ms:3}]", "lengths=8", "phases=training")
    assert [ms for ms, _ in calls[-6:]] == [1, 3] * 3


def test_a_mixer_that_would_be_too_slow_is_not_run_and_the_others_are(bench, calls):
    slow = "{name:clocked,ms:0.0001,power:2}"
    rows, out = bench(f"mixers=[{slow},{{name:clocked,ms:0.01}}]", "lengths=65536", "phases=training")
    assert [row["status"] for row in rows.values()] == ["too slow", "timed"]
    assert "about 429.5 s" in out
    assert max(length for ms, length in calls if ms == 0.0001) == 4096


@pytest.mark.parametrize(
    ("fault", "phase", "status", "note"),
    [
        ("memory", "training", "out of memory", "allocate"),
        ("nan", "prompt", "failed", "not finite"),
        ("step", "decoding", "failed", "step is off by"),
        ("late", "training", "failed", "KeyError"),
    ],
)
def test_a_mixer_that_cannot_be_timed_gets_a_row_that_says_why(bench, calls, fault, phase, status, note):
    rows, _ = bench(f"mixers=[{{name:clocked,fault:{fault},ms:2}},clocked]", "lengths=16", f"phases={phase}")
    faulty, other = rows.values()
    assert (faulty["status"], note in faulty["note"], faulty["ms"], other["status"]) == (status, True, "", "timed")


def test_a_name_stays_text_in_the_table(bench, own_registries, in_tmp):
    (in_tmp / "mine.py").write_text(
        PLUGIN + "\n    def step(self, x, state):\n        raise zoo.utils.errors.InputError('=1+1')"
    )
    rows, _ = bench("mixers=[mine]", "plugins=[mine.py]", "lengths=8", "phases=[training,prompt]")
    assert rows["mine", "prompt", 8]["note"] == "'=1+1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mixers=[orchd] out=b", "Did you mean 'orchid'"),
        ("mixers=[] out=b", "mixers is empty"),
        ("mixers=[gla,gla] out=b", "names gla twice"),
        ("mixers=[gla] mixer.heads=5 out=b", "gla: heads (5) must divide"),
        ("mixers=[gla] mixer.haeds=2 out=b", "Did you mean 'mixer.heads'"),
        ("lengths=[0] out=b", "lengths cannot be"),
        ("lengths=[] out=b", "lengths is empty"),
        ("length=8 out=b", "Did you mean 'lengths'"),
        ("phases=[train] out=b", "'training'"),
        ("tokens=8 batch_size=2 out=b", "only one"),
        ("trainer.device=mps out=b", "not mps"),
        ("orchid out=b", "not a setting"),
        ("mixers=[gla]", "out=bench"),
    ],
)
def test_bad_input_is_named_before_any_work(zoo_command, in_tmp, words, message):
    code, _, errors = zoo_command("bench", *words.split())
    assert (code, message in errors, list(in_tmp.iterdir())) == (2, True, []), errors


def test_it_is_an_error_if_nothing_was_timed(zoo_command, in_tmp):
    code, out, errors = zoo_command("bench", "mixers=[orchid]", "phases=decoding", "lengths=8", "out=b")
    assert (code, "cannot decode" in out, "No mixer could be timed" in errors) == (2, True, True)


def test_wide_gaps_between_lengths_are_probed():
    assert with_probes([64, 2048, 8192]) == [64, 2048, 8192]
    assert with_probes([64, 32768]) == [64, 2048, 8192, 32768]


@pytest.mark.parametrize(("earlier", "forecast"), [(1, 2), (0.5, 2), (0.25, 4), (0.01, 4)])
def test_a_forecast_grows_between_the_length_and_its_square(earlier, forecast):
    assert forecast_seconds([Pace(100, earlier), Pace(200, 1)], 400) == pytest.approx(forecast)


def test_the_figure_draws_what_was_timed():
    rows = [Row("a", "training", length, 2, ms=length / 100, peak_mib=length / 10) for length in (10, 20)]
    figure = draw([Row("b", "training", 10, 2, status="failed"), *rows])
    time, memory = (
        [line.get_xydata().tolist() for line in axes.lines if len(line.get_xdata())] for axes in figure.axes
    )
    assert (time, memory) == ([[[10, 5], [20, 5]]], [[[10, 1], [20, 2]]])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems get no limit")
def test_more_than_the_free_memory_is_refused_only_under_the_limit(monkeypatch):
    monkeypatch.setattr(system, "available_bytes", lambda: 2**28)
    with system.memory_limit(), pytest.raises(RuntimeError) as refusal:
        torch.empty(2**31, dtype=torch.uint8)  # whose pages are never touched
    assert is_out_of_memory(refusal.value)
    torch.empty(2**31, dtype=torch.uint8)
