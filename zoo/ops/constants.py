"""Build constant tensors once, and keep them on their device."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

from zoo.ops.dispatch.hardware import is_capturing

Builder = TypeVar("Builder", bound=Callable[..., Any])


def device_constant(build: Builder) -> Builder:
    """Cache `build(device, ...)` in a way that CUDA graphs allow."""
    captured: dict[int, Any] = {}  # a graph keeps only their addresses, so they must outlive the cache

    def build_and_wait(device: torch.device, *key: Hashable) -> Any:
        constant = build(device, *key)
        torch.cuda.current_stream(device).synchronize()  # the caller may be on another stream
        return constant

    @lru_cache(maxsize=32)
    def cached(device: torch.device, *key: Hashable) -> Any:
        if device.type != "cuda":
            with torch.inference_mode(False):  # autograd may save it later
                return build(device, *key)
        # While torch.compile warms a graph up, this thread allocates from a pool that no tensor may outlive.
        with ThreadPoolExecutor(1) as elsewhere:
            return elsewhere.submit(build_and_wait, device, *key).result()

    @wraps(build)
    def get(device: torch.device, *key: Hashable) -> Any:
        constant = cached(device, *key)
        if is_capturing(device):
            captured[id(constant)] = constant
        return constant

    return cast(Builder, get)
