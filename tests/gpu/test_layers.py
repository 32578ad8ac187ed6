import copy

import pytest
import torch

import zoo
from tests.helpers import SIX, assert_near, assert_near_with_grads
from zoo.ops.dispatch import auto, choice, slices, trial
from zoo.ops.dispatch.op import Backend

FUSED = [
    ("orchid", {}),
    ("orchid", {"transform": "dft", "placement": "frequency", "residual": True}),
    ("orchid", {"transform": "dft", "conditioning": "type2", "conditioning_padding": "circular"}),
    ("hyena", {}),
    ("hyena", {"order": 3, "causal": False}),
    ("m2", {}),
    ("s4d", {"short_conv": 3}),
    ("ckconv", {}),
    ("mamba", {"causal": False, "state_size": 4}),
    ("attention", {"heads": 2, "short_conv": 2, "window": 5}),
]


def twins(name, device, dim, **options):
    """A layer on the device, and its oracle: the same weights in float64 on the CPU, without the fused kernels."""
    layer = zoo.create_mixer(name, dim=dim, seq_len=35, **options)
    exact = copy.deepcopy(layer).double()
    exact.backend = "torch"
    return layer.to(device), exact


def check(layer, exact, x, tolerance, mask=None):
    x, wide = x.requires_grad_(), x.detach().double().cpu().requires_grad_()
    y, expected = layer(x, None if mask is None else mask.to(x.device)).cpu(), exact(wide, mask)
    assert_near_with_grads(y, expected, [x, *layer.parameters()], [wide, *exact.parameters()], tolerance)


@pytest.mark.parametrize(("name", "options"), FUSED, ids=str)
def test_a_layer_on_the_kernels(name, options, device):
    layer, exact = twins(name, device, 4, backend="triton", **options)
    x = torch.randn(2, 18, 4, device=device)
    check(layer, exact, x, 3e-3)  # cuDNN's grouped convolutions may use TF32
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, exact(x.double().cpu()), 6e-2)


@pytest.mark.parametrize("name", ["orchid", "m2", "mamba"])
def test_a_padded_batch_on_the_kernels(name, device):
    layer, exact = twins(name, device, 4, backend="triton")
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0, 0]]).bool()
    check(layer, exact, torch.randn(2, 9, 4, device=device), 3e-3, mask)


@pytest.mark.parametrize("name", ["hyena", "mamba"])
def test_decoding_on_the_kernels(name, device):
    layer, exact = twins(name, device, 4, backend="triton")
    x, state, outputs = torch.randn(1, 13, 4, device=device), None, []
    with torch.no_grad():
        for chunk in x.split([9, 1, 3], dim=1):
            y, state = layer.step(chunk, state)
            outputs.append(y)
    assert_near(torch.cat(outputs, dim=1), exact(x.double().cpu()), 1e-4)


@pytest.mark.parametrize("name", ["orchid", "hyena", "mamba", "attention"])
def test_the_kernels_compile_into_one_graph(name, device):
    torch.compiler.reset()
    layer, exact = twins(name, device, 8, backend="triton")
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for length in (10, 11):
        check(compiled, exact, torch.randn(2, length, 8, device=device), 3e-3)


@pytest.mark.filterwarnings("error:The GPU kernel")
@pytest.mark.parametrize(("name", "cases"), [("orchid", 6), ("m2", 3), ("mamba", 2), ("attention", 1)])
def test_by_default_a_layer_tries_its_kernels_and_takes_them(name, cases, device, pretend_gpu, monkeypatch):
    monkeypatch.setattr(trial, "median_ms", lambda forms, **options: {"torch": 2, "triton": 1})
    (layer, exact), x = twins(name, device, 8), torch.randn(2, 10, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        assert_near(layer(x), exact(x.double().cpu()), 6e-2)
    assert [entry["backend"] for entry in auto.DECISIONS.entries.values()] == ["triton"] * cases


@pytest.mark.parametrize("name", ["orchid", "hyena", "gla", "gated_deltanet", "mamba", "attention"])
def test_every_op_can_be_checked_on_a_slice(name, device, monkeypatch):
    """It runs on the torch forms, so that it covers the scans whose kernels need a GPU too."""
    calls, choose = [], choice._choose
    monkeypatch.setattr(choice, "_choose", lambda call, backend: calls.append(call) or choose(call, "torch"))
    monkeypatch.setattr(slices, "MAX_POINTS", 1)
    twins(name, device, 32)[0](torch.randn(2, 34, 32, device=device))
    calls = [call for call in calls if any(backend.needs_trial for backend in call.op.backends)]
    assert calls
    for call in calls:
        part = call.op.checked_part(call)
        assert part.first.numel() < 0.6 * call.first.numel()
        entry = trial.trial(Backend("reference", lambda call: call.op.reference), call)
        assert entry["error"] < 1e-4
        assert entry["shape"] == list(call.first.shape)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_compiled_cuda_graphs(backend, gpu):
    torch.compiler.reset()
    layer, exact = twins("orchid", gpu, 4, backend=backend)
    compiled = torch.compile(layer, mode="reduce-overhead")
    for _ in range(4):  # warm up, record, replay. No other test has this length, so its constants are new
        x = torch.randn(2, 44, 4, device=gpu, requires_grad=True)
        y = compiled(x)
        assert_near(y, exact(x.double().cpu()), 3e-3)
        y.sum().backward()
        layer.zero_grad()


@pytest.mark.filterwarnings("error:The GPU kernel")
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in SIX), ("attention", {"window": 20})], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_mixer_on_a_gpu(name, options, autocast, gpu):
    layer, exact = twins(name, gpu, 64, **options)
    x = torch.randn(2, 200, 64, device=gpu, requires_grad=True)
    wide = x.detach().double().cpu().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        y = layer(x)
    assert_near_with_grads(y.cpu(), exact(wide), [x], [wide], 8e-2 if autocast else 3e-3)


@pytest.mark.parametrize("window", [None, 20])
def test_flash_attn_on_a_padded_batch(window, gpu):
    pytest.importorskip("flash_attn")
    layer, exact = twins("attention", gpu, 64, backend="flash-attn", window=window, causal=False)
    x, mask = (
        torch.randn(3, 200, 64, device=gpu, requires_grad=True),
        torch.arange(200) < torch.tensor([[200], [77], [1]]),
    )
    wide = x.detach().double().cpu().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x, mask=mask.to(gpu))
    assert_near_with_grads(y.cpu(), exact(wide, mask=mask), [x], [wide], 8e-2)
