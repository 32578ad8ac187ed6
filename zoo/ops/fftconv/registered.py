"""The ops that torch knows by name, for the backends `auto`, `torch` and `triton`.

They are opaque to `torch.compile` and choose their implementation as they run, so a new length costs no
new graph. They keep only their inputs for the backward pass, and lay results out like their inputs.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.dispatch import choice
from zoo.ops.fftconv import tiled, transforms
from zoo.ops.precision import common_dtype, no_autocast


def _fused() -> Any:
    from zoo.ops.fftconv.rows import launch

    return launch


@torch.library.custom_op("zoo::filter", mutates_args=())
def filter_op(u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str, backend: str) -> Tensor:
    """`u` and the gates are (B, D, L); `weights` is (B or 1, D, K). `kind` is a mode or a transform."""
    module = _fused() if choice.for_filter(backend, kind, u, weights, pre, post) else tiled
    with no_autocast(u.device):
        return _laid_out_like(u, module.forward(u, weights, pre, post, kind))


@torch.library.custom_op("zoo::filter_backward", mutates_args=())
def _filter_backward(
    dy: Tensor, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, kind: str, backend: str
) -> list[Tensor]:
    module = _fused() if choice.for_filter(backend, kind, u, weights, pre, post) else tiled
    with no_autocast(u.device):
        grads = module.backward(dy, u, weights, pre, post, kind)
    return list(map(_laid_out_like, _present(u, weights, pre, post), grads))


@torch.library.custom_op("zoo::transform", mutates_args=())
def transform_op(x: Tensor, kind: str, length: int, adjoint: bool, backend: str) -> Tensor:
    """The orthonormal `dct` or real `dft` of size `length` along the last axis of (B, D, ·), or its adjoint."""
    module = _fused() if choice.for_transform(backend, kind, x, length) else transforms
    with no_autocast(x.device):
        result = module.adjoint(x, kind, length) if adjoint else module.analyse(x, kind)
    return _laid_out_like(x, result) if kind == "dct" else result.contiguous()


def _laid_out_like(model: Tensor, result: Tensor) -> Tensor:
    if result.stride() == model.stride() and result.is_contiguous():
        return result
    empty = torch.empty_like(model, dtype=result.dtype)
    return result if result.stride() == empty.stride() else empty.copy_(result)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _differentiate_filter(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    grads = iter(_filter_backward(dy, *inputs, *ctx.options))
    return *(None if tensor is None else next(grads) for tensor in inputs), None, None


def _empty_transform(x: Tensor, kind: str, length: int, adjoint: bool, backend: str) -> Tensor:
    if kind == "dct":
        return torch.empty_like(x)
    if adjoint:
        return x.new_empty(*x.shape[:-1], length, dtype=x.real.dtype)
    return x.new_empty(*x.shape[:-1], length // 2 + 1, dtype=x.dtype.to_complex())


def _keep_options(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.kind, ctx.length, ctx.adjoint, ctx.backend = inputs


def _differentiate_transform(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return transform_op(grad, ctx.kind, ctx.length, not ctx.adjoint, ctx.backend), None, None, None, None


filter_op.register_fake(lambda u, weights, pre, post, *_: torch.empty_like(u, dtype=common_dtype(u, pre, post)))
filter_op.register_autograd(_differentiate_filter, setup_context=_keep_inputs)
_filter_backward.register_fake(lambda dy, *inputs: [torch.empty_like(tensor) for tensor in _present(*inputs[:4])])
transform_op.register_fake(_empty_transform)
transform_op.register_autograd(_differentiate_transform, setup_context=_keep_options)
