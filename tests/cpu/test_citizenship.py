"""The CPU kernels beside the rest of a program: threads, processes, tracers, caches and a missing Numba."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx

import zoo
from tests.helpers import ROOT, SIX, VARIANTS, assert_near, assert_near_with_grads, build
from zoo.ops import chunk_gla, delta_rule, fft_conv, selective_scan, short_conv
from zoo.ops.cpu import launching, threads
from zoo.ops.linear import api as linear
from zoo.utils.errors import InputError

CONVOLVE = """
import sys, torch
from zoo.ops import short_conv
x = torch.randn(4, 300, 32)
assert torch.allclose(short_conv(x, torch.full((32, 1), 2.0)), 2 * x)
print("zoo.ops.cpu.launching" in sys.modules)
"""


@pytest.fixture
def launches(monkeypatch):
    """The modules of the kernels that ran."""
    seen, launch = [], launching.Kernel.__call__

    def noting(kernel, *arguments, **options):
        seen.append(kernel.function.__module__.split(".")[2])
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(launching.Kernel, "__call__", noting)
    monkeypatch.setattr(linear, "_beats_blas", lambda: True)
    return seen


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def python(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("is_padded", [False, True])
def test_every_layer_matches_float64(variant, is_padded):
    exact, x = build(variant, dim=24), torch.randn(3, 45, 24, requires_grad=True)
    layer, exact_x = build(variant, dim=24).float(), x.detach().double().requires_grad_()
    layer.load_state_dict(exact.state_dict())
    layer.backend, positions = "numba", torch.arange(45)
    mask = (
        (positions >= torch.tensor([[0], [4], [0]])) & (positions < torch.tensor([[45], [30], [9]]))
        if is_padded
        else None
    )
    assert_near_with_grads(
        layer(x, mask), exact(exact_x, mask), [x, *layer.parameters()], [exact_x, *exact.parameters()], 5e-4
    )


@pytest.mark.parametrize(
    ("name", "own"), [("orchid", {"fftconv", "shortconv"}), ("mamba", {"mamba", "shortconv"}), ("gla", {"gla"})]
)
def test_a_block_takes_the_kernels_by_default_and_none_under_torch(name, own, launches):
    block, x = zoo.Block(zoo.create_mixer(name, dim=64)), torch.randn(16, 130, 64, requires_grad=True)
    y = block(x)
    assert set(launches) == own | {"linear", "norm", "activation"}
    launches.clear()
    block.mixer.backend = "torch"
    expected = block(x)
    assert launches == []
    assert_near_with_grads(y, expected, [x, *block.parameters()], tolerance=1e-4)


def test_a_projection_keeps_its_hooks_and_its_frozen_weights(launches):
    mixer, x = zoo.create_mixer("hyena", dim=64), torch.randn(16, 130, 64)
    mixer.out_proj.register_forward_hook(lambda module, inputs, y: 0 * y + 7)
    mixer.in_proj.weight.requires_grad_(False)
    assert torch.equal(mixer(x), torch.full_like(x, 7))
    mixer(x).sum().backward()
    assert (launches.count("linear"), mixer.in_proj.weight.grad, mixer.in_proj.bias.grad.shape) == (6, None, (192,))


@pytest.mark.parametrize("part", ["mlp", "mlp_norm", "mixer.in_proj"])
@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_a_part_of_a_block_may_be_wrapped(part, how, launches):
    torch.compiler.reset()
    block, x = zoo.Block(zoo.create_mixer("hyena", dim=64)), torch.randn(16, 130, 64, requires_grad=True)
    expected = block(x)
    if how == "compiled":
        block.get_submodule(part).compile(backend="aot_eager", fullgraph=True)
    else:
        block.set_submodule(part, torch.nn.Sequential(checkpoint_wrapper(block.get_submodule(part))))
    assert_near_with_grads(block(x), expected, [x, *block.parameters()], tolerance=1e-4)


@pytest.mark.parametrize("name", SIX[:5])
@pytest.mark.parametrize("has_openmp", [True, False])
def test_python_threads_get_the_same_bits_as_one(name, has_openmp, two_threads, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: (None, 0))
    mixer, xs = zoo.create_mixer(name, dim=32), [torch.randn(4, 200 + n, 32, requires_grad=True) for n in range(6)]

    def gradient(x):
        return torch.autograd.grad(mixer(x).square().sum(), x)[0]

    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(gradient, xs), map(gradient, xs)))


def test_forked_workers_run_kernels_after_their_parent(two_threads):
    mixer, xs = zoo.create_mixer("hyena", dim=32).requires_grad_(False), list(torch.randn(3, 4, 200, 32))
    expected = list(map(mixer, xs))
    loader = torch.utils.data.DataLoader(
        xs, None, collate_fn=mixer, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    for got, wanted in zip(loader, expected, strict=True):
        assert_near(got, wanted, 1e-6)


def test_denormal_numbers_are_flushed_only_inside_a_kernel(two_threads):
    short_conv(torch.randn(4, 300, 32), torch.randn(32, 3))
    assert (torch.full((2**17,), 1e-30) * 1e-10).all()


@pytest.mark.parametrize("name", ["orchid", "mamba", "gated_deltanet"])
def test_a_compiled_layer_runs_the_kernels(name, launches):
    torch.compiler.reset()
    mixer, x = zoo.create_mixer(name, dim=16), torch.randn(2, 40, 16, requires_grad=True)
    mask = torch.arange(40) < torch.tensor([[40], [22]])
    y = torch.compile(mixer, backend="aot_eager", fullgraph=True)(x, mask)
    assert len(set(launches)) > 1
    assert_near_with_grads(y, mixer(x, mask), [x, *mixer.parameters()], tolerance=1e-4)


@pytest.mark.parametrize("name", ["hyena", "mamba"])
def test_tracers_and_batched_gradients_see_the_work(name):
    mixer, (x, other) = zoo.create_mixer(name, dim=4), torch.randn(2, 1, 6, 4)
    with torch.no_grad():
        assert_near(make_fx(mixer)(x)(other), mixer(other), 1e-5)
    jacobian = torch.autograd.functional.jacobian
    assert_near(jacobian(mixer, x, vectorize=True), jacobian(mixer, x), 1e-5)


def test_the_backend_by_name_refuses_float64():
    with pytest.raises(InputError, match="numba backend cannot run filter: it has no float64"):
        fft_conv(torch.randn(1, 2, 8).double(), torch.randn(2, 8), backend="numba")


def ones(*shape):
    return torch.ones(shape)


BAD_CALLS = {
    r"x must be a float tensor \(batch, length, channels\)": lambda: short_conv(ones(5, 4), ones(4, 3)),
    r"weight must be a float tensor \(4, 3\), .* from x as \(batch, length, channels\)": lambda: short_conv(
        ones(1, 5, 4), ones(5, 3)
    ),
    "mask must be a bool or integer tensor": lambda: short_conv(ones(1, 5, 4), ones(4, 3), mask=ones(1, 4).bool()),
    "from 0 to 2, not 3": lambda: short_conv(ones(1, 5, 4), ones(4, 3), past=3),
    r"B must be a float tensor \(1, 5, 2\)": lambda: selective_scan(*ones(2, 1, 5, 4), ones(4, 2), *ones(2, 1, 4, 2)),
    r"k must be a float tensor \(1, 2, 5, 4\), with size 1": lambda: chunk_gla(
        ones(1, 2, 5, 4), ones(1, 2, 5, 3), *ones(2, 1, 2, 5, 4)
    ),
    r"initial_state must be a float tensor \(1, 2, 4, 4\)": lambda: chunk_gla(
        *ones(4, 1, 2, 5, 4), initial_state=ones(4, 4)
    ),
    r"beta must be a float tensor \(batch, heads, length, 1\)": lambda: delta_rule(
        *ones(3, 1, 2, 5, 4), ones(1, 2, 5), ones(1, 2, 5, 1)
    ),
    "g must be .*, not None": lambda: chunk_gla(*ones(3, 1, 2, 5, 4), None),
    "initial_state must be .*, not a tuple": lambda: chunk_gla(*ones(4, 1, 2, 5, 4), initial_state=(1, 2)),
    "g is on meta": lambda: chunk_gla(*ones(3, 1, 2, 5, 4), ones(1, 2, 5, 4).to("meta")),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_named(message):
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message]()


@pytest.mark.slow
def test_the_cache_spares_the_next_process_and_is_mended(tmp_path):
    def compiles():
        used, errors = python(CONVOLVE, XDG_CACHE_HOME=str(tmp_path))
        assert used == "True"
        return errors.count("Compiling CPU kernels")

    assert [compiles(), compiles()] == [1, 0]
    (file,) = tmp_path.rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-100])
    assert [compiles(), compiles()] == [1, 0]
    assert not list((ROOT / "zoo").rglob("*.nbi"))


@pytest.mark.slow
def test_no_cache_and_no_numba(tmp_path):
    (tmp_path / "file").touch()
    assert python(CONVOLVE, XDG_CACHE_HOME=str(tmp_path / "file"))[0] == "True"
    assert python("import sys; sys.modules['numba'] = None" + CONVOLVE) == ("False", "")
