"""Independent random streams from one seed, so that nothing depends on what was drawn before."""

import hashlib

import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7], "little")


def generator_for(seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))
