"""`zoo tune` and `backend="auto"`, with the CPU and Triton's interpreter standing in for a GPU."""

import json
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import TINY, words
from zoo.errors import InputError
from zoo.ops import fft_conv
from zoo.ops.dispatch import table, trial, tuning
from zoo.ops.dispatch.choice import why_unavailable
from zoo.ops.dispatch.table import Case

launch = pytest.importorskip("zoo.ops.fftconv.rows.launch")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton does not interpret beside a GPU")

CPU = torch.device("cpu")
CASE = Case("causal", "static", torch.float32, 200)


@pytest.fixture(autouse=True)
def own_table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "is_cuda", lambda device: True)
    table.in_use.cache_clear()
    yield
    table.in_use.cache_clear()


def test_auto_uses_the_fused_kernel_only_where_the_table_says_so(monkeypatch):
    fused, forward = [], launch.forward
    monkeypatch.setattr(launch, "forward", lambda u, *others: fused.append(u.shape[-1]) or forward(u, *others))
    table.record(CPU, CASE, {"backend": "triton"})
    table.record(CPU, CASE._replace(length=512), {"backend": "torch"})
    for length in (9, 256, 257, 513):
        fft_conv(torch.randn(2, 1, length), torch.randn(1, 5))
    u = torch.randn(2, 1, 100)
    fft_conv(u, torch.randn(2, 1, 5))
    fft_conv(u, torch.randn(1, 5), mode="circular")
    fft_conv(u, torch.randn(1, 5).double())
    fft_conv(u.half(), torch.randn(1, 5))
    assert fused == [9, 256]


BAD_ENTRIES = [1, {"backend": "TRITON"}, {"backend": "torch", "ms": {"torch": "1", "triton": 2}}]
BAD_TABLES = [[], {"format": 2, "entries": {}}, *({"format": 1, "entries": {"a": entry}} for entry in BAD_ENTRIES)]


@pytest.mark.parametrize("content", ["", *map(json.dumps, BAD_TABLES)])
def test_a_damaged_table_is_named_and_kept(content):
    table.record(CPU, CASE, {"backend": "triton"})
    table.path_for(CPU).write_text(content)
    with pytest.warns(UserWarning, match="not a tuning table"):
        assert fft_conv(torch.ones(1, 1, 3), torch.ones(1, 3)).round().tolist() == [[[1, 2, 3]]]
    with pytest.raises(InputError, match="Delete it"):
        list(tuning.tune([CASE], CPU))
    assert table.path_for(CPU).read_text() == content


@pytest.mark.parametrize("case", [CASE, Case("dft", "bare", torch.float32, 36)])
def test_a_trial_times_a_right_kernel(case):
    entry = trial.trial(case, CPU, points=1, batch=2)
    assert 0 < entry["error"] < 1e-6
    assert entry["ms"][entry["backend"]] == min(entry["ms"].values())


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_trial_rejects_a_wrong_gradient(factor, monkeypatch):
    backward = launch.backward
    monkeypatch.setattr(launch, "backward", lambda *inputs: (lambda *g: [*g[:-1], g[-1] * factor])(*backward(*inputs)))
    entry = trial.trial(CASE, CPU, points=1, batch=1)
    assert (entry["backend"], entry["failure"][:6]) == ("torch", "off by")


def misbehave(case, device):
    if case.kind == "causal":
        os._exit(1)
    if case.kind == "bidirectional":
        time.sleep(600)
    if case.kind == "circular":
        raise RuntimeError("an illegal memory access\nwas encountered")
    return {"backend": "triton", "ms": {"torch": 3.0, "triton": 1.0}, "pid": os.getpid()}


@pytest.mark.slow
def test_crashes_hangs_and_errors_cost_only_their_case(monkeypatch):
    monkeypatch.setattr(tuning, "SECONDS_PER_CASE", 30)
    cases = [CASE._replace(kind=kind) for kind in ("causal", "bidirectional", "circular", "dct")]
    entries = [entry for _, entry in tuning.tune(cases, CPU, measure=misbehave)]
    failures = ["the process crashed", "no result in 30 s", "RuntimeError: an illegal memory access", None]
    assert [entry.get("failure") for entry in entries] == failures
    assert [table.prefers_fused(CPU, case) for case in cases] == [False, False, False, True]
    assert entries[-1]["pid"] != os.getpid()
    assert list(tuning.tune(cases[-1:], CPU, measure=misbehave)) == [(cases[-1], entries[-1])]  # not measured again


@pytest.mark.slow
def test_the_command_fills_the_table_and_training_stops_mentioning_it(zoo_command, monkeypatch):
    train = ["train", *words(TINY)]
    _, out, _ = zoo_command(*train)
    assert out.count("zoo tune") == 1
    assert "zoo tune" not in zoo_command(*train, "mixer=gla")[1]

    monkeypatch.setattr(tuning, "tune", partial(tuning.tune, measure=partial(trial.trial, points=1, batch=2)))
    code, out, _ = zoo_command(*out[out.index("zoo tune") :].splitlines()[0].split()[1:])
    entries = json.loads(table.path_for(CPU).read_text())["entries"]
    assert (code, len(entries), out.count("times as fast")) == (0, 12, 12)

    table.in_use.cache_clear()
    assert "zoo tune" not in zoo_command(*train, "seed=1")[1]
    assert "of 12 tuned cases" in zoo_command("list")[1]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lengths=[0]", "whole numbers"),
        ("dtypes=bf16", "Unknown dtype"),
        ("dtypes=[]", "at least one"),
        ("lengths=[128,300000]", "up to 262,144"),
        ("length=8", "'lengths'"),
        ("again=true", "GPU"),
    ],
)
def test_bad_input_and_a_missing_gpu_are_named(word, message, zoo_command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    code, _, errors = zoo_command("tune", word)
    assert code == 2
    assert message in errors


def test_triton_is_found_under_its_other_name(monkeypatch):
    packages = {"pytorch-triton": [SimpleNamespace(version="3.6.0+git9844da95")]}
    monkeypatch.setattr(table.metadata, "distributions", lambda name: packages.get(name, []))
    monkeypatch.setattr(table, "triton_version", table.triton_version.__wrapped__)
    assert why_unavailable(CPU) is None
    assert "3.6.0" in table.path_for(CPU).name
    packages.clear()
    assert "not installed" in why_unavailable(CPU)
    assert table.in_use(CPU) == {}


def test_the_list_says_why_a_backend_is_unavailable(zoo_command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "Unavailable: it needs an NVIDIA GPU" in zoo_command("list")[1]
