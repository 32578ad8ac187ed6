"""`backend="auto"`, with the CPU standing in for a GPU, and an op whose kernel does as it is told."""

import dataclasses
import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_near, assert_near_with_grads
from zoo.ops.dispatch import auto, hardware, slices, table, trial, watch
from zoo.ops.dispatch.backends import torch_backend, triton_backend
from zoo.ops.dispatch.choice import run
from zoo.ops.dispatch.op import Backend, Case, Op, Passes
from zoo.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CPU = torch.device("cpu")


@pytest.fixture
def kernel(pretend_gpu, monkeypatch):
    """The op squares `x`. `kernel.calls` has the shapes that its kernel saw."""
    kernel = SimpleNamespace(calls=[], error=None, backward_error=None, gradient=2, ms=1)

    def forward(x, save):
        kernel.calls.append(tuple(x.shape))
        if kernel.error:
            raise kernel.error
        return (x * x,), ()

    def backward(grads, saved, x):
        if kernel.backward_error:
            raise kernel.backward_error
        return (kernel.gradient * x * grads[0],)

    kernel.op = Op(
        "square",
        inputs=("x",),
        reference=torch.square,
        backends=(triton_backend(lambda call: Passes(forward, backward)), torch_backend(torch.square)),
        empty_outputs=lambda call: (torch.empty_like(call["x"]),),
        case=lambda call: Case("plain", 1, call["x"].shape[1]),
        per_sample=("x",),
    )
    monkeypatch.setattr(hardware, "why_unavailable", lambda device: None)
    monkeypatch.setattr(trial, "median_ms", lambda forms, **options: {"torch": 2, "triton": kernel.ms})
    return kernel


def uses_kernel(kernel, length=5, dtype=torch.float32, wrap=lambda square, x: square(x)):
    """Whether a second call goes to the kernel. Both must be right."""
    for _ in range(2):
        kernel.calls.clear()
        x = torch.randn(3, length, dtype=dtype, requires_grad=True)
        assert_near_with_grads(wrap(lambda x: run(kernel.op, "auto", x=x)[0], x), x * x, [x], tolerance=1e-6)
    return bool(kernel.calls)


def new_process():
    auto.DECISIONS = auto.Decisions()


def test_a_right_and_faster_kernel_runs_from_its_first_use_and_is_tried_once(kernel):
    assert uses_kernel(kernel)
    (entry,) = table.read(CPU).values()
    assert (entry["backend"], 0 < entry["error"] < 1e-6) == ("triton", True)
    new_process()
    kernel.ms = 3
    assert uses_kernel(kernel, length=8)
    assert not uses_kernel(kernel, length=9)  # a new case, and slower
    assert not uses_kernel(kernel, dtype=torch.float64)
    assert len(table.read(CPU)) == 2


@pytest.mark.parametrize("gradient", [2.001, torch.nan])
def test_a_wrong_kernel_gives_way_with_one_warning_in_each_process(kernel, gradient):
    kernel.gradient = gradient
    for _ in range(2):
        with pytest.warns(UserWarning, match="square plain float32.*failed.*off by") as caught:
            assert not uses_kernel(kernel)
        assert len(caught) == 1
        new_process()
        kernel.gradient = 2  # the table remembers


def test_a_kernel_that_does_not_build_gives_way_and_is_tried_by_the_next_process(kernel):
    kernel.error = RuntimeError("Failed to find C compiler\nand more")
    with pytest.warns(UserWarning, match="Failed to find C compiler$") as caught:
        assert [uses_kernel(kernel, length) for length in (5, 50)] == [False, False]
    assert (len(caught), table.read(CPU)) == (1, {})
    new_process()
    kernel.error = None
    assert uses_kernel(kernel)


@pytest.mark.parametrize("which", ["error", "backward_error"])
def test_a_kernel_that_raises_after_its_trial_gives_way(kernel, which):
    assert uses_kernel(kernel)
    setattr(kernel, which, RuntimeError("out of resources"))
    with pytest.warns(UserWarning, match="out of resources"):
        assert not uses_kernel(kernel)
    with pytest.raises(RuntimeError, match="out of resources"):
        run(kernel.op, "triton", x=torch.ones(1, 1, requires_grad=True))[0].backward()


@pytest.mark.parametrize("load", [lambda x: __import__("no_such_library"), lambda x: lambda x: x.view(-2)])
def test_another_librarys_kernel_that_breaks_after_its_trial_gives_way(kernel, load):
    assert uses_kernel(kernel)
    new_process()
    kernel.op = dataclasses.replace(kernel.op, backends=(triton_backend(load), torch_backend(torch.square)))
    with pytest.warns(UserWarning, match="failed, so torch runs instead"):
        assert not uses_kernel(kernel)


def test_auto_takes_the_first_backend_that_accepts_the_call_on_its_device(kernel):
    elsewhere = Backend("triton", lambda call: torch.neg, devices=("mps",))
    picky = Backend("torch-fftconv", lambda call: torch.abs, lambda call: "too long" if call["x"].numel() > 1 else None)
    op = dataclasses.replace(kernel.op, backends=(elsewhere, picky, torch_backend(torch.square)))
    x = torch.full((2, 1), -3.0)
    assert [run(op, backend, x=x[:1])[0].item() for backend in ("auto", "torch", "numba")] == [3, 9, 9]
    assert run(op, "auto", x=x)[0].tolist() == [[9], [9]]
    with pytest.raises(InputError, match="torch-fftconv backend cannot run square: too long"):
        run(op, "torch-fftconv", x=x)


def test_a_graph_takes_the_form_that_is_faster_on_the_device(kernel, monkeypatch):
    entry = {"backend": "torch", "device_ms": {"torch": 2, "triton": 1}}
    monkeypatch.setattr(auto, "trial", lambda backend, call: entry)
    assert not uses_kernel(kernel)
    auto.DECISIONS.is_for_graph = True
    assert uses_kernel(kernel)


def test_each_backend_of_an_op_has_its_own_trial(kernel, monkeypatch):
    monkeypatch.setattr(trial, "median_ms", lambda forms, **options: dict(zip(forms, (2, 1), strict=True)))
    wrong = Backend("flash-attn", lambda call: torch.abs, needs_trial=True)
    kernel.op = dataclasses.replace(kernel.op, backends=(wrong, *kernel.op.backends))
    for _ in range(2):
        with pytest.warns(UserWarning, match="by flash-attn failed"):
            assert uses_kernel(kernel)
        assert [entry["backend"] for entry in table.read(CPU).values()] == ["torch", "triton"]
        new_process()


def test_a_kernel_is_not_blamed_however_often_its_process_is_killed(kernel, monkeypatch):
    left_by_a_kill = []

    def killed(backend, call):
        left_by_a_kill.append(table.path_for(CPU).read_text())
        return trial.trial(backend, call)

    monkeypatch.setattr(auto, "trial", killed)
    assert uses_kernel(kernel)
    for _ in range(3):
        table.path_for(CPU).write_text(left_by_a_kill[-1])
        new_process()
        with pytest.warns(UserWarning, match="on trial when a process ended.*zoo tune"):
            assert uses_kernel(kernel)


def test_a_kernel_that_faults_the_gpu_is_not_tried_again(kernel, monkeypatch):
    def synchronize(device):
        if kernel.calls:
            raise kernel.error

    kernel.error = RuntimeError("illegal memory access")
    monkeypatch.setattr(hardware, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="illegal"):
        uses_kernel(kernel)
    new_process()
    with pytest.warns(UserWarning, match="faulted the GPU"):
        assert not uses_kernel(kernel)


def test_a_trial_that_hangs_is_marked_while_it_does(kernel, monkeypatch):
    def hang(backend, call):
        for _ in range(3000):
            if "hung" in table.path_for(CPU).read_text():
                return {"backend": "triton"}
            time.sleep(0.01)
        return {"backend": "torch"}

    monkeypatch.setattr(table, "IDLE_SECONDS", 0)
    monkeypatch.setattr(auto, "trial", hang)
    assert uses_kernel(kernel)


@pytest.fixture
def autotuner(kernel, monkeypatch):
    """The trial builds `kernels` kernels, telling Triton's listener of each as the compiler does."""
    knobs = pytest.importorskip("triton").knobs
    autotuner = SimpleNamespace(kernels=500, built=0, at_the_third=lambda: None)

    def build(backend, call):
        for _ in range(autotuner.kernels):
            time.sleep(0.01)
            autotuner.built += 1
            if autotuner.built == 3:
                autotuner.at_the_third()
            if knobs.compilation.listener:
                knobs.compilation.listener(src=None, metadata={}, metadata_group={}, times=None, cache_hit=False)
        return {"backend": "triton"}

    monkeypatch.setattr(auto, "trial", build)
    yield autotuner
    assert knobs.compilation.listener is None


def test_a_long_trial_shows_its_progress_to_the_user_and_to_other_processes(kernel, autotuner, monkeypatch, capsys):
    autotuner.kernels, marks = 40, []
    monkeypatch.setattr(watch, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(table, "mark_progress", marks.append)
    assert uses_kernel(kernel)
    assert re.search(r"First use of square plain .* by triton: [1-9]\d* GPU kernels built", capsys.readouterr().err)
    assert len(marks) == 40


def test_ctrl_c_does_not_wait_for_the_autotuner(kernel, autotuner):
    autotuner.at_the_third = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        uses_kernel(kernel)
    assert 3 <= autotuner.built < autotuner.kernels
    assert table.read(CPU) == {}


def test_a_deferred_ctrl_c_ends_the_trials_and_lets_the_step_finish_on_torch(kernel, autotuner):
    interrupted = threading.Event()
    autotuner.at_the_third = interrupted.set
    with auto.DECISIONS.stopping_trials_at(interrupted):
        assert [uses_kernel(kernel, length) for length in (5, 50)] == [False, False]
    assert (autotuner.built, table.read(CPU)) == (3, {})
    autotuner.kernels = 1
    assert uses_kernel(kernel)


@pytest.mark.parametrize(("advances", "asked"), [(True, 10), (False, 4)])
def test_a_wait_for_a_trial_ends_only_when_the_trial_stands_still(kernel, advances, asked, monkeypatch):
    assert uses_kernel(kernel)
    polls = []
    monkeypatch.setattr(table, "time", SimpleNamespace(monotonic=lambda: len(polls) * table.IDLE_SECONDS / 2))

    def is_over(seconds):
        polls.append(seconds)
        os.utime(table.path_for(CPU), (0, 0))
        if advances and len(polls) % 2:
            table.mark_progress(CPU)
        return len(polls) == 10

    assert table.wait_while_trials_advance(CPU, is_over) == advances
    assert len(polls) == asked


def test_the_lock_is_taken_only_for_a_trial_and_after_the_gpu_is_idle(kernel, monkeypatch):
    events, locked = [], table.locked
    monkeypatch.setattr(hardware, "synchronize", lambda device: events.append("synchronize"))
    monkeypatch.setattr(table, "locked", lambda *given: events.append("lock") or locked(*given))
    for _ in range(2):
        assert uses_kernel(kernel)
        new_process()
    assert events == ["synchronize", "lock"]


def test_a_large_call_is_checked_on_a_slice_and_timed_whole(kernel, monkeypatch):
    in_float64 = []

    def square(x):
        in_float64.extend([x.shape] * (x.dtype == torch.float64))
        return x * x

    def median_ms(forms, **options):
        kernel.calls.clear()
        forms["triton"]()
        return {"torch": 2, "triton": 1}

    monkeypatch.setattr(slices, "MAX_POINTS", 100)
    monkeypatch.setattr(trial, "median_ms", median_ms)
    backends = kernel.op.backends[0], torch_backend(square)
    op = dataclasses.replace(kernel.op, backends=backends, checked_part=slices.sliced_along(x=1))
    call = op.call(x=torch.ones(2, 1001))
    assert trial.trial(backends[0], call)["backend"] == "triton"
    assert (in_float64, kernel.calls) == ([(2, 57)], [(2, 1001)])
    kernel.gradient = 2.001
    assert "off by" in trial.trial(backends[0], call)["failure"]


def test_processes_that_start_together_share_each_trial(kernel, monkeypatch):
    tried = []
    monkeypatch.setattr(
        auto, "trial", lambda backend, call: time.sleep(0.05) or tried.append(call) or {"backend": "triton"}
    )
    calls = [kernel.op.call(x=torch.ones(1, length)) for length in (1, 2, 4) * 3]
    with ThreadPoolExecutor(9) as pool:
        assert all(pool.map(lambda call: auto.Decisions().prefers(kernel.op.backends[0], call), calls))
    assert len(tried) == len(table.read(CPU)) == 3


def test_a_trial_leaves_the_caller_alone(kernel):
    x, generator = torch.full((3, 5), torch.nan), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        run(kernel.op, "auto", x=x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert uses_kernel(kernel)
    assert uses_kernel(kernel, 9, wrap=lambda square, x: checkpoint(square, x, use_reentrant=False))
    assert uses_kernel(kernel, 17, wrap=lambda square, x: torch.compile(square, backend="aot_eager", fullgraph=True)(x))


def test_nothing_is_tried_during_a_capture(kernel, monkeypatch):
    monkeypatch.setattr(hardware, "is_capturing", lambda device: True)
    assert not uses_kernel(kernel)
    assert table.read(CPU) == auto.DECISIONS.entries == {}


def test_second_derivatives_and_functorch_go_by_the_reference(kernel):
    x = torch.randn(3, 5, requires_grad=True)
    (dx,) = torch.autograd.grad(run(kernel.op, "auto", x=x)[0].sum(), x, create_graph=True)
    assert_near(torch.autograd.grad(dx.square().sum(), x)[0], 8 * x, 1e-6)
    assert_near(torch.func.grad(lambda x: run(kernel.op, "auto", x=x)[0].sum())(x), 2 * x, 1e-6)


def test_a_cache_that_cannot_be_written_costs_only_the_trial(kernel, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert uses_kernel(kernel)


BAD_ENTRIES = [1, {"backend": 1}, {"backend": "torch", "ms": {"torch": "1", "triton": 2}}]
BAD_TABLES = [[], {"format": 2, "entries": {}}, *({"format": 1, "entries": {"a": entry}} for entry in BAD_ENTRIES)]


@pytest.mark.parametrize("content", ["", *map(json.dumps, BAD_TABLES)])
def test_a_damaged_table_is_named_and_kept(kernel, content):
    table.path_for(CPU).parent.mkdir(parents=True)
    table.path_for(CPU).write_text(content)
    with pytest.warns(UserWarning, match="not a tuning table"):
        assert uses_kernel(kernel)
    with pytest.raises(InputError, match="Delete it"):
        table.read(CPU)
    assert table.path_for(CPU).read_text() == content


def test_the_first_releases_table_opens_and_is_kept_but_decides_nothing(kernel):
    """A table is named after the revision of the kernels that it timed. This is the name that release gave it."""
    path = Path(
        os.environ["XDG_CACHE_HOME"], "mixer-zoo/tuning", f"cpu-triton-{hardware.triton_version()}-7ad5af62.json"
    )
    old = {
        "causal static bfloat16 256": {
            "backend": "triton",
            "error": 2e-3,
            "ms": {"torch": 2.0, "triton": 1.0},
            "shape": [64, 64, 256],
        },
        "dct bare float32 128": {"backend": "torch", "failure": "the process crashed"},
    }
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"format": 1, "entries": old}))
    assert uses_kernel(kernel)
    assert table.read_file(path) == old
    assert table.path_for(CPU).parent == path.parent
    assert [key.split()[0] for key in table.read(CPU)] == ["square"]


def test_the_second_releases_table_opens(tmp_path):
    times = {"ms": {"torch": 1.0, "triton": 2.0}, "device_ms": {"torch": 0.5, "triton": 0.1}}
    old = {
        "rope 4-heads bfloat16 D=64 L<=256 small": {"backend": "torch", "error": 2e-3, "tried": 1e9, **times},
        "transform dct dense float32 D=64 L<=256 small": {"backend": "torch", "failure": "died", "deaths": 1},
    }
    (tmp_path / "table.json").write_text(json.dumps({"format": 1, "entries": old}))
    assert table.read_file(tmp_path / "table.json") == old


def test_triton_is_found_under_its_other_name(monkeypatch):
    packages = {"pytorch-triton": [SimpleNamespace(version="3.6.0+git9844da95")]}
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(hardware.metadata, "distributions", lambda name: packages.get(name, []))
    monkeypatch.setattr(hardware, "package_version", hardware.package_version.__wrapped__)
    assert hardware.why_unavailable(CPU) is None
    assert "3.6.0" in table.path_for(CPU).name
    packages.clear()
    assert "not installed" in hardware.why_unavailable(CPU)
