import copy

import pytest
import torch

import zoo
from tests.helpers import assert_near, assert_near_with_grads

SIX = ["orchid", "hyena", "m2", "gla", "mamba", "attention"]
FUSED = [("orchid", {}), ("orchid", {"transform": "dft", "conditioning": "type2"}), ("hyena", {}), ("m2", {})]


def twins(name, device, dim, **options):
    """A layer on the device, and its oracle: the same weights in float64 on the CPU, without the fused kernels."""
    layer = zoo.create_mixer(name, dim=dim, seq_len=35, **options)
    exact = copy.deepcopy(layer).double()
    exact.backend = "torch"
    return layer.to(device), exact


def check(layer, exact, x, tolerance):
    x, wide = x.requires_grad_(), x.detach().double().cpu().requires_grad_()
    assert_near_with_grads(layer(x).cpu(), exact(wide), [x], [wide], tolerance)


@pytest.mark.parametrize(("name", "options"), FUSED)
def test_a_layer_on_the_fused_kernels(name, options, device):
    layer, exact = twins(name, device, 4, backend="triton", **options)
    x = torch.randn(2, 35, 4, device=device)
    check(layer, exact, x, 3e-3)  # cuDNN's short convolutions may use TF32
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, exact(x.double().cpu()), 6e-2)


def test_a_padded_batch_on_the_fused_kernels(device):
    layer, exact = twins("orchid", device, 4, backend="triton")
    x, mask = torch.randn(2, 35, 4), torch.arange(35) < torch.tensor([[35], [20]])
    assert_near(layer(x.to(device), mask.to(device)), exact(x.double(), mask), 3e-3)


@pytest.mark.parametrize("name", ["orchid", "hyena"])
def test_the_fused_kernels_compile_into_one_graph(name, device):
    torch.compiler.reset()
    layer, exact = twins(name, device, 4, backend="triton")
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for length in (35, 36):
        check(compiled, exact, torch.randn(2, length, 4, device=device), 3e-3)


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


@pytest.mark.parametrize("name", SIX)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_mixer_on_a_gpu(name, autocast, gpu):
    layer, exact = twins(name, gpu, 64)
    x = torch.randn(2, 200, 64, device=gpu, requires_grad=True)
    wide = x.detach().double().cpu().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        y = layer(x)
    assert_near_with_grads(y.cpu(), exact(wide), [x], [wide], 8e-2 if autocast else 3e-3)
