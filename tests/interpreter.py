"""Triton's interpreter, made quicker, truer to a GPU, and strict about memory."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def set_up(monkeypatch):
    _skip_needless_work(monkeypatch)
    _round_to_nearest(monkeypatch)
    _check_addresses(monkeypatch)


def _skip_needless_work(monkeypatch):
    """It patches its language again at every call inside a kernel, and redoes each integer sum in 64 bits."""
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__

    def call_directly(function, *arguments, **options):
        if function.fn.__module__.startswith("zoo."):
            return function.rewrite()(*arguments, **options)
        return call(function, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_directly)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _round_to_nearest(monkeypatch):
    """It truncates to bfloat16, where a GPU rounds."""
    convert = interpreter._convert_float

    def by_torch(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(data)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return torch.from_numpy(np.array(data)).view(torch.bfloat16).float().numpy()
        return convert(data, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", by_torch)


def _check_addresses(monkeypatch):
    """Each load and store must stay within one of the launch's tensors."""
    builder, launch, extents = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__, []
    load, store = builder.create_masked_load, builder.create_masked_store

    def noting_extents(executor, *arguments, **options):
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        lasts = [sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) for t in tensors]
        extents[:] = [(t.data_ptr(), t.data_ptr() + n * t.element_size()) for t, n in zip(tensors, lasts, strict=True)]
        return launch(executor, *arguments, **options)

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            assert any(first <= low and high <= last for first, last in extents), "out of bounds"

    def checked_load(self, pointers, mask, *others):
        check(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, value, mask, *others):
        check(pointers, mask)
        return store(self, pointers, value, mask, *others)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", noting_extents)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
