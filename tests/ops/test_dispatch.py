"""`backend="auto"`, with the CPU standing in for a GPU, and an op whose kernel does as it is told."""

import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_near, assert_near_with_grads
from zoo.ops.dispatch import auto, hardware, table, trial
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


def test_a_trial_that_kills_its_process_twice_is_not_repeated_but_an_interrupted_one_is(kernel, monkeypatch):
    left = []

    def stopped(backend, call):
        left.append(table.path_for(CPU).read_text())
        raise KeyboardInterrupt

    monkeypatch.setattr(auto, "trial", stopped)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            uses_kernel(kernel)
        assert table.read(CPU) == {}
        table.path_for(CPU).write_text(left[-1])
    with pytest.warns(UserWarning, match="died or hung"):
        assert not uses_kernel(kernel)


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


BAD_ENTRIES = [1, {"backend": "TRITON"}, {"backend": "torch", "ms": {"torch": "1", "triton": 2}}]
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


def test_the_entries_of_the_first_release_are_read_and_kept(kernel):
    old = {
        "causal static bfloat16 256": {"backend": "triton", "error": 2e-3, "ms": {"torch": 2, "triton": 1}},
        "dct bare float32 128": {"backend": "torch", "failure": "the process crashed"},
    }
    table.path_for(CPU).parent.mkdir(parents=True)
    table.path_for(CPU).write_text(json.dumps({"format": 1, "entries": old}))
    assert uses_kernel(kernel)
    assert old.items() < table.read(CPU).items()


def test_triton_is_found_under_its_other_name(monkeypatch):
    packages = {"pytorch-triton": [SimpleNamespace(version="3.6.0+git9844da95")]}
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(hardware.metadata, "distributions", lambda name: packages.get(name, []))
    monkeypatch.setattr(hardware, "triton_version", hardware.triton_version.__wrapped__)
    assert hardware.why_unavailable(CPU) is None
    assert "3.6.0" in table.path_for(CPU).name
    packages.clear()
    assert "not installed" in hardware.why_unavailable(CPU)
