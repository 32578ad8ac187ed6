"""Derive independent random streams from one seed, so that nothing depends on what was drawn before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7], "little")


def generator_for(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


def seed_globals(seed: int, *purpose: str | int) -> None:
    """Seed the generators of torch, NumPy and Python, which users' code may draw from."""
    derived = derive_seed(seed, *purpose)
    torch.default_generator.manual_seed(derived)  # `torch.manual_seed` visits every backend, which slows a short step
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(derived)
    np.random.seed(derived % 2**32)
    random.seed(derived)


@contextmanager
def global_seed(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the global generators, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        seed_globals(seed, *purpose)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
