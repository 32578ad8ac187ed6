"""These tests run on the GPU where there is one, and else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

KERNELS = ("filter_forward", "filter_backward", "transform", "outer_pass")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """The interpreter patches its language again at every call inside a kernel, which is most of its time."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang

    def patch_once(function):
        is_inner = function.__module__.startswith("zoo.") and function.__name__ not in KERNELS
        return None if is_inner else patch(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
